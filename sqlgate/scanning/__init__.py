"""Patterns in what an agent reads and sends: secrets to blank out, and injected instructions."""

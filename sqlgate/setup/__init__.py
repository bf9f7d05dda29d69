"""Helping the owner: a starter policy, a role that matches a policy, and verdicts ahead of time."""

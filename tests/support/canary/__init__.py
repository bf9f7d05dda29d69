"""The search for leaks that tests/canary runs."""

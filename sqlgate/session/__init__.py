"""One connection, as a state machine with no I/O. Start with `states.py`, then `session.py`."""

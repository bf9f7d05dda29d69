"""Sockets, logins, workers, timers and catalog refresh: all that a session needs done for it."""

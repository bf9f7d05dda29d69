"""Putting back the rows that committed transactions changed."""

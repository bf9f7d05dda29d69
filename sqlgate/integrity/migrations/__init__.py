"""Gate 2 for migrations: what each statement did, and which of them need a person."""

"""Gate 1 for an agent with `migrations`: which schema changes pass, and which need a person."""

"""sqlgate against a direct connection and PgBouncer. Run `python -m benchmarks --help`."""

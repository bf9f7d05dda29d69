"""Gate 3, audit: the signed, append-only ledger."""

"""Forensics over the ledger: a timeline, judging again, running again, and learning a policy."""

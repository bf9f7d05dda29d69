"""Gate 2, state integrity: snapshots, deltas, thresholds and budgets."""

"""Gate 1, admissibility: the policy file, and pure verdicts on statements."""

"""The middle ground between yes and no: risk, review and single-use grants."""

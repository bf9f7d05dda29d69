"""The rows that a transaction changed: finding, keeping and showing them."""

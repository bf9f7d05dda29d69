"""Gate 1: statement + catalog + policy -> verdict."""

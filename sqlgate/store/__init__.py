"""State that outlives a process: credentials, freezes and budget counters."""

"""What names mean in the guarded database, and the digests of its schema and permissions."""

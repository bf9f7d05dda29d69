"""The session between an agent and Postgres, and the server round it."""

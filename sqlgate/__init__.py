"""A firewall between an AI agent and Postgres."""

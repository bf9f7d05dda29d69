"""The Postgres protocol: framing, messages, TLS and logins. Bytes only, no policy."""

"""What people see in a browser: the console, its metrics, and the incident report."""

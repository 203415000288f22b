"""Fault tests: workers share threads while things break, and a checker reads what is left."""

"""Data sources, and their division among clients, the auditor and the test set."""

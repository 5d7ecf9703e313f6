"""Canaries: what the auditing client brings."""

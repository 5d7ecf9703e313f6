"""Probes and findings: replays that choose the strongest canary, and name the cause of a leak."""

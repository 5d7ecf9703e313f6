"""Attacks: what an observer computes from the released models."""

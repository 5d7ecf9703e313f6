"""Scenario files: schema, defaults, checks, overrides and sweeps. Imports no torch, Flower or Ray."""

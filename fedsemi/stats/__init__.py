"""Bounds, ROC summaries and accounting. Imports no torch, Flower or Ray."""

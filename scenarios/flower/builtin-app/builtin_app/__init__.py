"""Runs the built-in federation of fedsemi under `flwr run`."""

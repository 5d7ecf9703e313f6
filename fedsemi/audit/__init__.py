"""Canaries, attacks and the games that they play."""

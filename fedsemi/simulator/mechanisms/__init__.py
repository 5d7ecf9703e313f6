"""DP mechanisms, each with its claim."""

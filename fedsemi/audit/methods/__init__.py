"""Methods: how replays are spent, and what evidence they give."""

"""A user's Flower code as a subject. It runs in processes of its own, whose code is in `inside`."""

"""Games: how trials are produced."""

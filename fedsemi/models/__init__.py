"""Models as flat vectors: the built-in ones, and the user's own modules, losses and weights."""

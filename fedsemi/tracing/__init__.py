"""Looking for one record in one sequence of saved global models."""

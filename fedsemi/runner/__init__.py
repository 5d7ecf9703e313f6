"""From a scenario to a run folder: planning, workers and storage."""

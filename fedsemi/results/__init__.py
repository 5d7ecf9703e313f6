"""What a run found, and the folders in which that is stored. Imports no torch."""

"""What every part shares: the five interfaces, claims, random streams and errors."""

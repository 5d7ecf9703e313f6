"""What people read: the terminal summary, plots and HTML."""

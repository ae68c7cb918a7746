"""The spot check: a short replay that looks for state which leaks between rows, or from batch to batch."""

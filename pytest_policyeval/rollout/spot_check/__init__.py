"""The spot check is a short replay that looks for state which leaks between rows or batches."""

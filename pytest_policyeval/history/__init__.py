"""Earlier runs, read back from their results folders."""

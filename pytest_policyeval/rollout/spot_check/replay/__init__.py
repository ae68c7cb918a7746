"""This package holds what a replay needs: logs of the batch, and the state from before it."""

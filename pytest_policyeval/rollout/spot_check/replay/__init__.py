"""What a replay needs: a tape of the batch, and the state from before it."""

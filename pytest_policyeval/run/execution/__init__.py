"""The side of a run that exists in each worker: it simulates batches, and feeds the gates."""

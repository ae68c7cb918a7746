"""The side of a run that exists once: it hands out batches, keeps their results and writes the reports."""

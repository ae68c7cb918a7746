"""`--policy-verify`, which checks the evaluation itself by running trials of its batches."""

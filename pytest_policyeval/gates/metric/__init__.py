"""The gate on a metric's mean."""

"""Views of one run's results."""

"""From a marker to pytest's items and a plan."""

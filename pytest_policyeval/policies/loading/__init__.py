"""From a reference to a running policy."""

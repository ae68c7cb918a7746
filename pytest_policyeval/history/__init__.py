"""This package reads earlier runs back from their results folders, and compares them."""

"""Simulating on a Ray cluster."""

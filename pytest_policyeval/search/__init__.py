"""Looks for failures within the ranges of the conditions, and shrinks them to their causes."""

"""This package computes the table of `policyeval report`, and shows it as text, JSON or SVG."""

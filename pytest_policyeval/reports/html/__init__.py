"""This package makes report.html, and holds its templates, scripts and charts."""

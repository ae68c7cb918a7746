"""report.html: its templates, scripts and charts."""

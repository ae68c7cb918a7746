"""The templates, styles and scripts that are inlined into report.html."""

"""This package follows each evaluation through many runs, and draws that as the page of `--html`."""

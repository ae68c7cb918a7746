"""Pure functions that compute metrics from one episode's trajectory belong here."""

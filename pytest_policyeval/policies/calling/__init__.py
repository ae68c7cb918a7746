"""The driver, which calls any policy in one way, and the adapters for each kind of policy."""

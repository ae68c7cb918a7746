"""The ledger, the runner that serves it, results and gates."""

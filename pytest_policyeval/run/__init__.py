"""One run without pytest: its plan, its ledger, its workers and `evaluate()`."""

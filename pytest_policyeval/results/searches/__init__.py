"""The results of searches, and what gates and reports say of them."""

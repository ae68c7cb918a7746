"""The kinds of task, and the simulations under them."""

"""The adapter of MuJoCo Playground's and Brax's environments, which are pure functions in JAX."""

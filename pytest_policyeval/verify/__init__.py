"""`--policy-verify`: checks of the evaluation itself."""

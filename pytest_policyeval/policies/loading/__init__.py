"""The steps from a located reference to a policy that is ready to run, and the checks on the way."""

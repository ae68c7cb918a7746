"""How `policyeval run` learns that its pytest came to an orderly end."""

# This environment variable names a file, to which the plugin writes
# {"code": exit code, "results": folder or null}.
VERDICT_FILE = "POLICYEVAL_VERDICT_FILE"

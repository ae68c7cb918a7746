"""The names under which the plugin's parts find each other, within a process and between processes."""

import pytest

# In an xdist worker's input: its channel to the coordinator, and on another machine, the controller's rootdir.
CHANNEL = "policyeval_channel"
ROOT = "policyeval_root"

# The names of plugins.
CONTROLLER = "policyeval-controller"
ITEMS = "policyeval-items"
# It makes a pytest run a Ray worker.
RAY_SESSION = "policyeval-ray-session"

# Attributes that items put on their reports, which carry them to the controller.
GATE = "policyeval_gate"
# The gate failed with a message that says everything, so its traceback adds nothing.
MESSAGE_ONLY = "policyeval_message_only"
MISSED = "policyeval_missed"
REPLAY = "policyeval_replay"

NO_POLICY = "no policy to evaluate: run with --policy=PATH, or give the marker a policy"
STOPPED = "policyeval stopped the run"
# The exit code of a run with no valid result.
UNTRUSTWORTHY = pytest.ExitCode.INTERRUPTED

#: What a module or class under a marker holds, whether or not it is selected.
COLLECTED = pytest.StashKey[list[pytest.Item | pytest.Collector]]()

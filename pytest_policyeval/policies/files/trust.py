"""The check that comes before any code from a checkpoint is run."""

from pytest_policyeval.base.errors import PolicyEvalError


def require_trust(trusted: bool, reason: str) -> None:
    """Raise unless the user trusts the file.

    Args:
        trusted: Whether the user allows code from checkpoints to run.
        reason: What in the file can run code. It opens the error message.
    """
    if not trusted:
        raise PolicyEvalError(
            f"{reason}, and loading that can run code. If you trust whoever wrote the file, "
            "add --policy-trust (in Python, trust=True)."
        )

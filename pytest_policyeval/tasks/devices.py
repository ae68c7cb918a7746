"""Which torch device a policy, and a simulation that lives on one, runs on."""

import torch

from ..records.errors import PolicyEvalError


def choose_device(asked: str | None) -> str:
    if asked is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.zeros(1, device=asked).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise PolicyEvalError(f"the device {asked!r} is not available ({cause}). Try cpu.") from None
    return asked


def take_own_gpu(worker: int) -> None:
    """With several GPUs, make `cuda` mean another one in each worker."""
    if torch.cuda.device_count() > 1:
        torch.cuda.set_device(worker % torch.cuda.device_count())

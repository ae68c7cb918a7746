"""Which torch device a policy, and a simulation that lives on one, runs on."""

import torch

from pytest_policyeval.base.errors import PolicyEvalError


def choose_device(asked: str | None) -> str:
    if asked is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.zeros(1, device=asked).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise PolicyEvalError(f"the device {asked!r} is not available ({cause}). Try cpu.") from None
    return asked


def take_own_gpu(worker: str | None, asked: str | None) -> None:
    """With several GPUs, make `cuda` mean another one in each of xdist's workers, which are gw0, gw1 and so on."""
    if worker is not None and asked in (None, "cuda") and torch.cuda.device_count() > 1:
        torch.cuda.set_device(int("".join(filter(str.isdecimal, worker)) or 0) % torch.cuda.device_count())


def cuda_index(device: str) -> int:
    """Which GPU a CUDA device's name means in this process, for libraries other than torch."""
    if (index := torch.device(device).index) is not None:
        return index
    return torch.cuda.current_device()

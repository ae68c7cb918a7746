"""Chooses the torch device that policies and simulations run on."""

import torch

from pytest_policyeval.base.errors import PolicyEvalError


def choose_device(asked: str | None) -> str:
    """Return the device that was asked for, if it works. None means CUDA if it is available."""
    if asked is None:
        if torch.cuda.is_available():
            return "cuda"
        return "cpu"
    try:
        torch.zeros(1, device=asked).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise PolicyEvalError(f"the device {asked!r} is not available ({cause}). Try cpu.") from None
    return asked


def gpu_memory(asked: str | None) -> int | None:
    """Return the bytes of the smallest GPU that a device's name may stand for, or None if there is none.

    This is all of its memory. What is free would differ from run to run.
    """
    cards = [card for card in range(torch.cuda.device_count()) if asked in (None, "cuda", f"cuda:{card}")]
    if not (cards and torch.cuda.is_available()):
        return None
    return min(int(torch.cuda.get_device_properties(card).total_memory) for card in cards)


def take_own_gpu(worker: str | None, asked: str | None) -> None:
    """Spread xdist's workers (gw0, gw1 and so on) over the GPUs, by setting which one `cuda` means."""
    if worker is None or asked not in (None, "cuda"):
        return
    gpus = torch.cuda.device_count()
    if gpus > 1:
        digits = "".join(filter(str.isdecimal, worker))
        torch.cuda.set_device(int(digits or 0) % gpus)


def cuda_index(device: str) -> int:
    """Return the GPU that a CUDA device's name means in this process, for libraries other than torch."""
    if (index := torch.device(device).index) is not None:
        return index
    return torch.cuda.current_device()

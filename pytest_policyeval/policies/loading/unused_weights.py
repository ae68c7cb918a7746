"""Checking that a user's load function used all of its file. `strict=False` skips weights silently."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from pytest_policyeval.policies.formats.checkpoint_file import CheckpointFile

_STATISTICS = re.compile(r"obs.*(norm|rms|mean|std|var)|(?<![a-z])norm(ali[sz]er)?(?![a-z])|running_mean_std")
_TRAINING_ONLY = re.compile(r"privileged|critic|value|reward|return|grad")


def notice_unused_weights(file: CheckpointFile, modules: Sequence[torch.nn.Module]) -> None:
    """Add notices for parameters that are not from the file, and for statistics that were not loaded.

    Args:
        file: The checkpoint, after the load function has run.
        modules: The torch modules of the policy that it returned.
    """
    if not file._returned_weights or not modules:
        return
    from_file: set[bytes] = set()
    for weights in file._returned_weights.values():
        from_file.update(_signature(value) for value in weights.values() if _is_plain(value))
    not_loaded = _parameters_not_among(from_file, modules)
    if not_loaded:
        text = f"load returned a policy whose {_first_few(not_loaded)} did not come from the file."
        file._notice("parameters not loaded", text)
    unused = _unused_entries(file, _signatures_in(modules))
    statistics = [name for name in unused if _STATISTICS.search(name) and not _TRAINING_ONLY.search(name)]
    if statistics:
        text = (
            f"it holds what look like observation statistics, {_first_few(statistics)}, "
            "which the policy may not be using."
        )
        file._notice("statistics not loaded", text)


def _parameters_not_among(signatures: set[bytes], modules: Sequence[torch.nn.Module]) -> list[str]:
    names = []
    for module in modules:
        for name, value in module.named_parameters():
            if _signature(value) not in signatures:
                names.append(name)
    return names


def _signatures_in(modules: Sequence[torch.nn.Module]) -> set[bytes]:
    """Return the signatures of all parameters, buffers and tensor attributes."""
    signatures = set()
    for module in modules:
        for part in module.modules():
            for value in (*part.parameters(recurse=False), *part.buffers(recurse=False), *vars(part).values()):
                if _is_plain(value):
                    signatures.add(_signature(value))
    return signatures


def _unused_entries(file: CheckpointFile, in_policy: set[bytes]) -> list[str]:
    """Name the file's tensors and mappings that did not end up in the policy."""
    # Weights that were asked for by key may well be applied outside any module, so they count as used.
    asked_keys = [key for key in file._returned_weights if key is not None]
    main_weights = file._returned_weights.get(None, {})
    unused = [name for name, value in main_weights.items() if _is_plain(value) and _signature(value) not in in_policy]
    if not isinstance(file._contents, Mapping):
        return unused
    for key, value in file._contents.items():
        was_asked_for = any(asked == key or asked.startswith(f"{key}.") for asked in asked_keys)
        if was_asked_for or key in main_weights:
            continue
        if isinstance(value, Mapping) or (hasattr(value, "shape") and not _is_among(value, in_policy)):
            unused.append(str(key))
    return unused


def _is_among(value: Any, signatures: set[bytes]) -> bool:
    """Tell whether an entry has one of these signatures. Text, a sparse tensor or a Gymnasium space has none."""
    try:
        return _signature(value) in signatures
    except (TypeError, ValueError, RuntimeError):
        return False


def _is_plain(value: Any) -> bool:
    return torch.is_tensor(value) and not value.is_quantized and value.layout == torch.strided


def _signature(values: Any) -> bytes:
    """Return bytes that tell tensors apart, and that survive a change of precision."""
    first_values = torch.as_tensor(values).detach().flatten()[:32]
    return first_values.to(torch.bfloat16).float().cpu().numpy().tobytes()


def _first_few(names: Sequence[str]) -> str:
    text = ", ".join(names[:4])
    if len(names) > 4:
        text += f" and {len(names) - 4} more"
    return text

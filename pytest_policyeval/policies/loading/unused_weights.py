"""Whether a user's load function used all of its file. `strict=False` leaves things out without a word."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from pytest_policyeval.policies.formats.checkpoint_file import CheckpointFile

_STATISTICS = re.compile(r"obs.*(norm|rms|mean|std|var)|(?<![a-z])norm(ali[sz]er)?(?![a-z])|running_mean_std")
_NOT_THE_POLICYS = re.compile(r"privileged|critic|value|reward|return|grad")


def notice_what_load_left_out(file: CheckpointFile, modules: Sequence[torch.nn.Module]) -> None:
    if not (file._handed_out and modules):
        return
    saved = {name: _sample(value) for name, value in file._handed_out.items() if _is_plain(value)}
    known = set(saved.values())
    strangers = [name for module in modules for name, value in module.named_parameters() if _sample(value) not in known]
    if strangers:
        file._notice(
            "parameters not loaded", f"load returned a policy whose {_some(strangers)} did not come from the file."
        )
    held = {
        _sample(value)
        for module in modules
        for part in module.modules()
        for value in (*part.parameters(False), *part.buffers(False), *vars(part).values())
        if _is_plain(value)
    }
    # Those that it asked for by key may well be applied outside any module.
    unused = [
        name.partition(".")[2] for name, sample in saved.items() if name.startswith("None.") and sample not in held
    ]
    for key, value in file._contents.items() if isinstance(file._contents, Mapping) else ():
        asked = any(name.startswith(f"{key}.") or name == f"None.{key}" for name in saved)
        if not asked and (isinstance(value, Mapping) or (hasattr(value, "shape") and _sample(value) not in held)):
            unused.append(str(key))
    if statistics := [name for name in unused if _STATISTICS.search(name) and not _NOT_THE_POLICYS.search(name)]:
        text = (
            f"it holds what look like observation statistics, {_some(statistics)}, which the policy may not be using."
        )
        file._notice("statistics not loaded", text)


def _is_plain(value: Any) -> bool:
    return torch.is_tensor(value) and not value.is_quantized and value.layout == torch.strided


def _sample(values: Any) -> bytes:
    """Enough to tell tensors apart, and the same after a change of precision."""
    return torch.as_tensor(values).detach().flatten()[:32].to(torch.bfloat16).float().cpu().numpy().tobytes()


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")

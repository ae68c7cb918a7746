"""Stamps, which are files beside checkpoints that record the task that each was trained on."""

import json
import os
from contextlib import closing
from pathlib import Path

from pytest_policyeval.base.atomic_write import replacing
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.policies.references.resolve import Source, path_sha256, stamp_path
from pytest_policyeval.schema.setup import Notice
from pytest_policyeval.tasks.fingerprint.parts import differences, fingerprint
from pytest_policyeval.tasks.open import as_task, open_simulation
from pytest_policyeval.tasks.protocol import Simulation, SimulationOptions

STAMP_VERSION = 1


def stamp(checkpoint: str | os.PathLike[str], task: object) -> Path:
    """Write `CHECKPOINT.stamp.json` beside a checkpoint that was just saved.

    A later evaluation then warns if the task's code, parameters or compiled model have changed.

    Args:
        checkpoint: The saved file or folder.
        task: The task that it was trained on.

    Returns:
        The path of the stamp.
    """
    path = Path(checkpoint).absolute()
    if not path.exists():
        raise PolicyEvalError(f"{checkpoint} does not exist. Save the checkpoint first, and then stamp it.")
    task = as_task(task)
    with closing(open_simulation(task, SimulationOptions())) as simulation:
        parts = fingerprint(simulation.parts)
    content = {"stamp_version": STAMP_VERSION, "checkpoint_sha256": path_sha256(path), "task": task.name, **parts}
    sidecar = stamp_path(path)
    with replacing(sidecar) as draft:
        draft.write_text(json.dumps(content, indent=1) + "\n")
    return sidecar


def stamp_notices(source: Source, simulation: Simulation) -> list[Notice]:
    """Return a notice if a checkpoint's stamp is unreadable, outdated or of another task."""
    if source.path is None:
        return []
    sidecar = stamp_path(source.path.absolute())
    if not sidecar.exists():
        return []
    reference = source.plan.reference
    current = fingerprint(simulation.parts)
    try:
        stored = json.loads(sidecar.read_bytes())
        if stored["stamp_version"] != STAMP_VERSION:
            raise ValueError(f"its version is {stored['stamp_version']!r}; a later policyeval may read it")
        trained_on = {}
        for part in current:
            trained_on[part] = {name: str(value) for name, value in stored[part].items()}
        stamped_sha256 = stored["checkpoint_sha256"]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = str(error)
        if isinstance(error, KeyError):
            cause = f"it lacks {error}"
        text = f"{sidecar.name} cannot be read ({cause}), so it is not known whether the task has changed."
        return [Notice("unreadable stamp", text)]
    if stamped_sha256 != source.plan.sha256:
        text = f"{reference} was saved again after it was stamped, so it is not known whether the task has changed."
        return [Notice("outdated stamp", text)]
    if changes := differences(trained_on, current):
        text = f"The task has changed since {reference} was trained: {'; '.join(changes)}."
        if source.transforms:
            text += f" A stamp cannot tell whether {' and '.join(source.transforms)} can make up for that."
        return [Notice("task changed", text)]
    return []

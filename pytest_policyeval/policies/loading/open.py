"""From a located reference to a policy that is ready to run."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from pytest_policyeval.arrays.devices import choose_device
from pytest_policyeval.arrays.seeding import seeded_globals
from pytest_policyeval.base.errors import PolicyEvalError, error_context
from pytest_policyeval.policies.calling.builtin import Noop, Random
from pytest_policyeval.policies.calling.driver import Driver
from pytest_policyeval.policies.calling.openpi_client import ServerPolicy
from pytest_policyeval.policies.calling.state.reach import modules_in
from pytest_policyeval.policies.calling.torch_modules import device_of
from pytest_policyeval.policies.files.tensors import is_safetensors, is_torch_save
from pytest_policyeval.policies.formats.checkpoint_file import CheckpointFile, DescribesItself, LoadSettings
from pytest_policyeval.policies.formats.registry import loader_for
from pytest_policyeval.policies.formats.sb3.live_model import is_live_model, open_live_model
from pytest_policyeval.policies.references.resolve import BUILT_IN, Source, import_attribute, path_sha256
from pytest_policyeval.schema.setup import Notice, PolicySetup
from pytest_policyeval.tasks.protocol import Simulation, Task

from .stamps import stamp_notices
from .unused_weights import notice_what_load_left_out

Load = Callable[[CheckpointFile], Any]


def open_policy(
    source: Source, task: Task, simulation: Simulation, settings: LoadSettings, load: Load | None = None
) -> tuple[Driver, PolicySetup]:
    """`load` is the marker's function, which the checkpoint's own takes the place of."""
    checkpoint = source.checkpoint
    with error_context(f"{source.plan.label} could not be loaded"), seeded_globals(0), torch.inference_mode(False):
        device = choose_device(settings.device)
        if source.path is None:
            policy, setup = _without_file(source, simulation, settings, device)
        else:
            own = (
                import_attribute(checkpoint.load, source.base) if isinstance(checkpoint.load, str) else checkpoint.load
            )
            policy, setup = _from_file(
                CheckpointFile(source, task, simulation, settings, device), own or load, settings
            )
        return Driver(policy, task, simulation.actions, chunk=checkpoint.chunk, sampled=settings.sampled), setup


def open_adversary(
    source: Source, task: Task, simulation: Simulation, settings: LoadSettings, load: Load | None = None
) -> tuple[Driver, PolicySetup]:
    """It sees the policy's observations, and always takes its deterministic actions."""
    if simulation.disturbances is None:
        raise PolicyEvalError(
            f"the task {task.name} takes no disturbance, so the adversary {source.plan.label} would change nothing. "
            "Give the task a disturb function that applies the adversary's action, or leave the adversary out."
        )
    if source.path is None and source.policy is None and source.typed == "random":
        random = Random(simulation.disturbances, adversary=True)
        return Driver(random, task, simulation.disturbances, chunk=None, sampled=False), PolicySetup("built in")
    its_view = copy.copy(simulation)
    its_view.actions = simulation.disturbances
    return open_policy(source, task, its_view, replace(settings, sampled=False), load)


def _without_file(
    source: Source, simulation: Simulation, settings: LoadSettings, device: str
) -> tuple[Any, PolicySetup]:
    checkpoint, reference = source.checkpoint, source.plan.reference
    if checkpoint.weights != "raw" or checkpoint.load is not None or checkpoint.normalize != "auto":
        raise PolicyEvalError("weights, load and normalize are options for files, and this is not one. Leave them out.")
    if source.policy is None and reference not in BUILT_IN:
        text = f"{reference} is a server. It is neither seeded nor reset, so another run may give other episodes."
        setup = PolicySetup("openpi server", "the server", notices=(Notice("not repeatable", text),))
        return ServerPolicy(reference, settings.timeout), setup
    if source.policy is None:
        return {"noop": Noop, "random": Random}[reference](simulation.actions), PolicySetup("built in")
    policy = source.policy() if isinstance(source.policy, type) else source.policy
    if is_live_model(policy):
        return open_live_model(policy, simulation)
    if not isinstance(policy, torch.nn.Module):
        return policy, PolicySetup("Python object")
    if settings.device is not None or isinstance(checkpoint.reference, str):
        policy.to(device)
    return policy, PolicySetup("torch module", device_of(policy))


def _from_file(file: CheckpointFile, load: Load | None, settings: LoadSettings) -> tuple[Any, PolicySetup]:
    _refuse_placeholder(file)
    policy, kind = _load(file, load, settings)
    checkpoint = file._source.checkpoint
    if checkpoint.weights == "ema" and "weights" not in file._heeded:
        raise PolicyEvalError(
            f"it has no EMA weights to choose ({kind}). Leave out weights=ema, or read file.state_dict() in load."
        )
    if checkpoint.normalize != "auto" and "normalize" not in file._heeded:
        raise PolicyEvalError(f"normalize does not apply to it ({kind}). Leave that option out.")
    if path_sha256(file.path) != file._source.plan.sha256:
        raise PolicyEvalError("it changed during the run. Evaluate a copy that the trainer does not overwrite.")
    if isinstance(policy, torch.nn.Module):
        policy.to(file.device)
    notice_what_load_left_out(file, modules_in(policy))
    notices = (*stamp_notices(file._source, file._simulation), *file._notices)
    return policy, PolicySetup(kind, file.device, file._files, notices)


def _load(file: CheckpointFile, load: Load | None, settings: LoadSettings) -> tuple[Any, str]:
    if load is not None:
        try:
            policy = load(file)
        except DescribesItself:
            # One marker serves both sides, and the other may be an export.
            pass
        else:
            if policy is None or isinstance(policy, tuple):
                raise PolicyEvalError(f"load must return the policy, but it returned {policy!r}.")
            return policy, f"loaded by {getattr(load, '__name__', 'a function')}()"
    for plugin in settings.plugins:
        if (policy := plugin(file)) is not None:
            return policy, "loaded by a plugin"
    if (loader := loader_for(file)) is not None:
        return loader.load(file), loader.FORMAT
    if is_torch_save(file) or is_safetensors(file):
        if isinstance(file._contents, torch.nn.Module):
            return file._contents, "pickled torch module"
        raise PolicyEvalError(
            "it holds weights but not the network that they fit. Give the marker a load function:\n"
            "    def load(file):\n"
            "        policy = MyPolicy()\n"
            "        policy.load_state_dict(file.state_dict())\n"
            "        return policy"
        )
    if file.path.is_dir():
        raise PolicyEvalError("it is a folder with no policy in a known layout. For a run, add :best or :latest.")
    raise PolicyEvalError(
        f"its content is in no known format (it starts with {file._head[:16]!r}). "
        "Check that it is the right file and whole, or give the marker a load function."
    )


def _refuse_placeholder(file: CheckpointFile) -> None:
    if file.path.is_file() and not file._head:
        raise PolicyEvalError("the file is empty. Save or copy it again.")
    if file._head.startswith(b"version https://git-lfs"):
        raise PolicyEvalError("the file is a Git LFS pointer, not the checkpoint. Run git lfs pull.")

"""Loading a located policy and giving it a driver."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from pytest_policyeval.arrays.devices import choose_device
from pytest_policyeval.arrays.random_streams import Stream
from pytest_policyeval.arrays.seeding import seeded_globals
from pytest_policyeval.base.errors import PolicyEvalError, error_context
from pytest_policyeval.policies.calling.builtin import Noop, Random
from pytest_policyeval.policies.calling.driver import Driver
from pytest_policyeval.policies.calling.protocol import RowPolicy
from pytest_policyeval.policies.calling.server.policy import ServerPolicy
from pytest_policyeval.policies.calling.state.reach import modules_in
from pytest_policyeval.policies.calling.torch_modules import device_of
from pytest_policyeval.policies.calling.transforms import Transform
from pytest_policyeval.policies.files.probe import GIT_LFS_MAGIC
from pytest_policyeval.policies.formats.checkpoint_file import CheckpointFile, LoadSettings, WholePolicyError
from pytest_policyeval.policies.formats.registry import loader_for, whole_policy_format
from pytest_policyeval.policies.formats.sb3.live_model import is_live_model, open_live_model
from pytest_policyeval.policies.references.checkpoint import given_options
from pytest_policyeval.policies.references.resolve import Source, import_attribute, path_sha256
from pytest_policyeval.schema.setup import UNKNOWN_DEVICE, PolicySetup
from pytest_policyeval.tasks.protocol import Simulation, Task

from .stamps import stamp_notices
from .unused_weights import notice_unused_weights

Load = Callable[[CheckpointFile], Any]


class OpenPolicy(NamedTuple):
    """A policy that is ready to run, and what the report says about it."""

    driver: Driver
    setup: PolicySetup


class _Loaded(NamedTuple):
    policy: Any
    setup: PolicySetup


class _FileContent(NamedTuple):
    policy: Any
    format_name: str


def open_policy(
    source: Source, task: Task, simulation: Simulation, settings: LoadSettings, load: Load | None = None
) -> OpenPolicy:
    """Load a policy for a task.

    Args:
        source: What `locate` found.
        task: The task that the policy will run on.
        simulation: The task's open simulation.
        settings: The run's settings for loading.
        load: The marker's load function. A checkpoint's own `load` option replaces it.
    """
    with (
        error_context(f"{source.plan.label} could not be loaded"),
        seeded_globals(0),
        torch.inference_mode(False),
        ExitStack() as undo,
    ):
        _refuse_options_of_other_kinds(source)
        device = choose_device(settings.device)
        transforms = {
            option: Transform(option, function, settings.key_stream) for option, function in source.transforms.items()
        }
        if source.is_server:
            policy = _open_server(source, task, simulation, settings)
            undo.callback(policy.close)
            setup = policy.setup
        elif source.path is None:
            policy, setup = _without_file(source, simulation, settings, device)
        else:
            load = _checkpoints_own_load(source) or load
            file = CheckpointFile(source, task, simulation, settings, device, whole_policy_format)
            policy, setup = _from_file(file, load, settings)
        chunk = source.checkpoint.chunk
        driver = Driver(
            policy,
            task,
            simulation.actions,
            chunk=chunk,
            sampled=settings.sampled,
            key_stream=settings.key_stream,
            **transforms,
        )
        undo.pop_all()
        return OpenPolicy(driver, setup)


def open_adversary(
    source: Source, task: Task, simulation: Simulation, settings: LoadSettings, load: Load | None = None
) -> OpenPolicy:
    """Load an adversary, which sees the policy's observations and always acts deterministically.

    The arguments are those of `open_policy`.
    """
    if simulation.disturbances is None:
        raise PolicyEvalError(
            f"the task {task.name} takes no disturbance, so the adversary {source.plan.label} would change nothing. "
            "Give the task a disturb function that applies the adversary's action, or leave the adversary out."
        )
    if source.is_built_in and source.typed == "random" and not source.transforms:
        random = Random(simulation.disturbances, adversary=True)
        driver = Driver(random, task, simulation.disturbances, chunk=None, sampled=False)
        return OpenPolicy(driver, PolicySetup("built in"))
    # To the adversary, the task's disturbances are the action space.
    adversary_view = copy.copy(simulation)
    adversary_view.actions = simulation.disturbances
    settings = replace(settings, sampled=False, key_stream=Stream.ADVERSARY_KEYS)
    return open_policy(source, task, adversary_view, settings, load)


def _checkpoints_own_load(source: Source) -> Load | None:
    load = source.checkpoint.load
    if isinstance(load, str):
        imported: Load = import_attribute(load, source.base)
        return imported
    return load


def _refuse_options_of_other_kinds(source: Source) -> None:
    given = given_options(source.checkpoint).keys()
    if source.path is None and given & {"weights", "load", "normalize"}:
        raise PolicyEvalError("weights, load and normalize are options for files, and this is not one. Leave them out.")
    if not source.is_server and given & {"protocol", "concurrency"}:
        raise PolicyEvalError("protocol and concurrency are options for servers, and this is not one. Leave them out.")
    if source.is_built_in and source.transforms:
        raise PolicyEvalError("it reads no observations, and gives the task's own actions. Leave out observe and act.")


def _open_server(source: Source, task: Task, simulation: Simulation, settings: LoadSettings) -> ServerPolicy:
    return ServerPolicy(
        source.plan.reference,
        protocol=source.checkpoint.protocol,
        concurrency=source.checkpoint.concurrency,
        task={**simulation.setup.labels, "name": task.name},
        timeout=settings.timeout,
    )


def _without_file(source: Source, simulation: Simulation, settings: LoadSettings, device: str) -> _Loaded:
    """Open a built-in policy or a Python object."""
    checkpoint = source.checkpoint
    reference = source.plan.reference
    if source.is_built_in:
        policy_class = {"noop": Noop, "random": Random}[reference]
        return _Loaded(policy_class(simulation.actions), PolicySetup("built in"))

    policy = source.policy
    if isinstance(policy, type):
        policy = policy()
    if is_live_model(policy):
        return _Loaded(*open_live_model(policy, simulation))
    if not isinstance(policy, torch.nn.Module):
        return _Loaded(policy, PolicySetup("Python object", _device_in_use(policy)))
    # A module that was passed as an object stays where it is, unless a device was asked for.
    if settings.device is not None or isinstance(checkpoint.reference, str):
        policy.to(device)
    return _Loaded(policy, PolicySetup("torch module", device_of(policy)))


def _from_file(file: CheckpointFile, load: Load | None, settings: LoadSettings) -> _Loaded:
    _refuse_placeholder(file)
    policy, format_name = _run_loaders(file, load, settings)
    _refuse_ignored_options(file, format_name)
    if path_sha256(file.path) != file._source.plan.sha256:
        raise PolicyEvalError("it changed during the run. Evaluate a copy that the trainer does not overwrite.")
    if isinstance(policy, torch.nn.Module):
        policy.to(file.device)
    notice_unused_weights(file, modules_in(policy))
    notices = (*stamp_notices(file._source, file._simulation), *file._notices)
    device = file.device
    if not isinstance(policy, torch.nn.Module | RowPolicy):
        device = _device_in_use(policy)
    setup = PolicySetup(format_name, device, file._dependencies, notices)
    return _Loaded(policy, replace(setup, gpu=file._gpu, device_notice=file._device_notice))


def _device_in_use(policy: object) -> str:
    """Return where a user's function or object computes, going by the torch modules that it can reach."""
    devices = [device_of(module) for module in modules_in(policy)]
    if not devices and torch.cuda.is_available():
        return UNKNOWN_DEVICE
    return next((device for device in devices if device != "cpu"), "cpu")


def _run_loaders(file: CheckpointFile, load: Load | None, settings: LoadSettings) -> _FileContent:
    """Try the user's load function, then the plugins, then the known formats."""
    if load is not None:
        try:
            policy = load(file)
        except WholePolicyError:
            # One marker serves the candidate and the baseline, and one of them may be an export.
            pass
        else:
            if policy is None or isinstance(policy, tuple):
                raise PolicyEvalError(f"load must return the policy, but it returned {policy!r}.")
            return _FileContent(policy, f"loaded by {getattr(load, '__name__', 'a function')}()")
    for plugin in settings.plugins:
        policy = plugin(file)
        if policy is not None:
            return _FileContent(policy, "loaded by a plugin")
    loader = loader_for(file)
    if loader is not None:
        return _FileContent(loader.load(file), loader.FORMAT)
    if not (file._probe.is_torch_save() or file._probe.is_safetensors()):
        raise _unknown_format_error(file)
    if isinstance(file._contents, torch.nn.Module):
        return _FileContent(file._contents, "pickled torch module")
    raise PolicyEvalError(
        "it holds weights but not the network that they fit. Give the marker a load function:\n"
        "    def load(file):\n"
        "        policy = MyPolicy()\n"
        "        policy.load_state_dict(file.state_dict())\n"
        "        return policy"
    )


def _unknown_format_error(file: CheckpointFile) -> PolicyEvalError:
    if file.path.is_dir():
        return PolicyEvalError("it is a folder with no policy in a known layout. For a run, add :best or :latest.")
    return PolicyEvalError(
        f"its content is in no known format (it starts with {file._probe.head[:16]!r}). "
        "Check that it is the right file and whole, or give the marker a load function."
    )


def _refuse_ignored_options(file: CheckpointFile, format_name: str) -> None:
    checkpoint = file._source.checkpoint
    if checkpoint.weights == "ema" and "weights" not in file._options_read:
        raise PolicyEvalError(
            f"it has no EMA weights to choose ({format_name}). "
            "Leave out weights=ema, or read file.state_dict() in load."
        )
    if checkpoint.normalize != "auto" and "normalize" not in file._options_read:
        raise PolicyEvalError(f"normalize does not apply to it ({format_name}). Leave that option out.")


def _refuse_placeholder(file: CheckpointFile) -> None:
    if file.path.is_file() and not file._probe.head:
        raise PolicyEvalError("the file is empty. Save or copy it again.")
    if file._probe.head.startswith(GIT_LFS_MAGIC):
        raise PolicyEvalError("the file is a Git LFS pointer, not the checkpoint. Run git lfs pull.")

"""This module hashes what each side's episodes depend on, as far as that is known before they run."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import FunctionType
from typing import NamedTuple

from pytest_policyeval.cache.inputs.access_log import AccessLog
from pytest_policyeval.cache.inputs.files import Files, NotCached, Signature, Unhashable, digest, process_start
from pytest_policyeval.cache.inputs.machine import accelerator, machine
from pytest_policyeval.cache.inputs.modules import files_of_name
from pytest_policyeval.cache.inputs.values import Hasher, has_name
from pytest_policyeval.policies.calling.driver import Driver
from pytest_policyeval.policies.references.resolve import Source, import_attribute
from pytest_policyeval.rollout.job import Job
from pytest_policyeval.schema.setup import PolicySetup
from pytest_policyeval.tasks.open import kind_of
from pytest_policyeval.tasks.protocol import Simulation


@dataclass(frozen=True)
class Caching:
    """This says where a job's batches are kept, and names the inputs that its callables hide."""

    folder: Path
    # Paths below it are keyed by their relative names, so that the project can move.
    root: Path = field(default_factory=Path.cwd)
    # The functions behind the job's rules, or for methods their classes.
    # None means that the job's rules are those functions themselves.
    rules: Sequence[object] | None = None
    fixtures: Mapping[str, object] = field(default_factory=dict)
    # The same for the job's loader plugins.
    loaders: Sequence[object] | None = None
    # The files of modules that run without being imported, such as conftest.py.
    modules: Sequence[str] = ()
    # Source files that changed after this time may not be what is running.
    since: float = field(default_factory=process_start)


class KeyPart(NamedTuple):
    """This is one part of a key: the task's, the fixtures' or a player's."""

    sha256: str
    # Where the hashed code lies. That counts only for batches that opened files.
    places: Sequence[str]
    # By path, what shows whether a hashed file has changed since.
    signatures: Mapping[str, Signature]


def _part(hasher: Hasher, *facts: object) -> KeyPart:
    return KeyPart(digest(hasher.finish(), *facts), hasher.places, hasher.signatures)


def fixtures_part(caching: Caching, files: Files) -> KeyPart:
    """Return the part for the fixtures that the task and the rules take."""
    hasher = Hasher(files)
    for name, value in sorted(caching.fixtures.items()):
        try:
            hasher.add(f"the fixture {name}", (name, value))
        except Unhashable as error:
            raise NotCached(str(error), lasting=True) from None
    return _part(hasher)


def task_part(job: Job, caching: Caching, simulation: Simulation, files: Files) -> KeyPart:
    """Return the part for the task and the rules, which both sides share.

    It leaves out the evaluation's name and its number of episodes, since they change no episode.
    """
    plan, task = job.plan, job.task
    model = getattr(task, "model", None)
    compiled = None
    if isinstance(model, str | os.PathLike):
        compiled = os.path.abspath(model)
    hasher = Hasher(files, compiled=compiled)
    hasher.add("the task", task)
    hasher.add("the task", simulation.parts.code)
    if kind_of(task).env_per_row:
        # The environment as it was built, whoever chose its settings.
        hasher.add("the task", dict(simulation.parts.parameters), strict=False)
    functions = caching.rules
    if functions is None:
        functions = [rule.function for rule in job.rules]
    for rule, function in zip(job.rules, functions, strict=True):
        hasher.add(f"the rule {rule.name}", (rule.name, function))
    for module in caching.modules:
        hasher.add_file(module)
    # The batch's own settings come from its spec.
    settings = (job.settings.sampled, plan.spot_check)
    # The setup has the hash of the model as it was compiled, with its includes and meshes.
    built = (asdict(simulation.setup), accelerator(simulation.device))
    return _part(hasher, settings, built, files.name(os.getcwd()), machine(files))


def refuse_unkeyable(source: Source) -> None:
    """Raise `NotCached` for a policy that no key can describe."""
    if source.is_server:
        raise NotCached("it is a server, which may answer differently next time", lasting=True)
    given = source.checkpoint.reference
    # A module's own function or class is what module:attribute would name.
    named = isinstance(given, FunctionType | type) and has_name(sys.modules.get(given.__module__), given)
    if not (named or isinstance(given, str | os.PathLike)):
        raise NotCached("it is a live object. Save it to a file, or name it as module:attribute", lasting=True)


def is_custom(job: Job, source: Source, setup: PolicySetup) -> bool:
    """Say whether the policy may hold code other than a library's."""
    if source.transforms:
        return True
    if source.path is None:
        return source.policy is not None
    return job.settings.trust or setup.format.startswith("loaded by")


def policy_part(
    job: Job, caching: Caching, source: Source, driver: Driver, setup: PolicySetup, loading: AccessLog, files: Files
) -> KeyPart:
    """Return one player's part, which holds neither its role nor where its files lie."""
    if how := loading.policy_external_call or loading.task_external_call:
        raise NotCached(f"loading it {how}")
    hasher = Hasher(files)
    checkpoint = source.checkpoint
    _add_policy_code(hasher, job, caching, source)
    for option, function in source.transforms.items():
        hasher.add(f"its {option} function", (option, function))
    if is_custom(job, source, setup):
        # What was made of the file: a load function may go by its name, or pick a class that a config file names.
        hasher.add("it", driver, strict=False)
    opened = {
        path: found
        for path, found in loading.read.items()
        if found and not (os.path.isdir(path) or _in_checkpoint(path, source.path))
    }
    contents = [files.content(path) for path in opened]
    normalize = checkpoint.normalize
    if normalize not in ("auto", "none"):
        normalize = "file"
    identity: str | None = source.plan.reference
    if source.path is not None:
        identity = source.plan.sha256
    part = _part(
        hasher,
        identity,
        (checkpoint.weights, checkpoint.chunk, normalize, job.settings.trust),
        (setup.format, accelerator(setup.device), list(setup.files.values()), contents),
        {name: os.environ[name] for name in loading.variables & set(os.environ)},
    )
    return part._replace(signatures={**part.signatures, **opened})


def _add_policy_code(hasher: Hasher, job: Job, caching: Caching, source: Source) -> None:
    """Hash the code that is the policy, or else the code that loads its file."""
    if source.policy is not None:
        hasher.add("it", source.policy)
        module = source.plan.reference.partition(":")[0]
        for file in files_of_name(module, str(source.base)):
            hasher.add_file(file)
    elif source.path is not None:
        load = source.checkpoint.load
        if isinstance(load, str):
            load = import_attribute(load, source.base)
        hasher.add("its load function", load or job.load)
        loaders = caching.loaders
        if loaders is None:
            loaders = job.settings.plugins
        hasher.add("a loader plugin", tuple(loaders))


def _in_checkpoint(path: str, checkpoint: Path | None) -> bool:
    """Say whether the checkpoint's own hash covers a file. It leaves out a folder's hidden entries."""
    if checkpoint is None:
        return False
    root = os.path.abspath(checkpoint)
    if not Path(path).is_relative_to(root):
        return False
    return path == root or not os.path.relpath(path, root).startswith(".")

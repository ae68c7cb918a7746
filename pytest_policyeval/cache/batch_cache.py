"""This module finds and stores the batches of one runner. A failure here never loses a result."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from pytest_policyeval.arrays.seeding import seeded_globals
from pytest_policyeval.cache.inputs.access_log import AccessLog
from pytest_policyeval.cache.inputs.files import Files, NotCached, digest, signature
from pytest_policyeval.cache.inputs.modules import imported_modules
from pytest_policyeval.policies.calling.driver import Driver
from pytest_policyeval.rollout.job import Finished, Job, ReplayCheck
from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.diagnostics import NOT_CACHED, BatchDiagnostics
from pytest_policyeval.schema.episode_result import EpisodeResult, are_same_rows
from pytest_policyeval.schema.plan import ADVERSARY
from pytest_policyeval.schema.setup import Notice, PolicySetup, Setup
from pytest_policyeval.schema.spot_checks import CACHED_EPISODES, SpotCheck
from pytest_policyeval.tasks.protocol import Simulation

from .entries import CacheEntry, drop_entries, mark_used, read_entry, read_generation, write_entry
from .keys import Caching, KeyPart, fixtures_part, is_custom, policy_part, refuse_unkeyable, task_part


@dataclass(frozen=True)
class _NoKey:
    """This says why a side has no key, and whether that cause is permanent."""

    text: str
    lasting: bool


class BatchCache:
    """This is the `ResultStore` of `--policy-cache`.

    A key is a hash of the batch's spec, and of the contents of everything that the spec names.
    """

    def __init__(self, job: Job, caching: Caching) -> None:
        self._job = job
        self._caching = caching
        self._files = Files(caching.root, caching.since)
        # One for the runner's whole life: code may read a file in one batch, and remember it for the others.
        self._running = AccessLog()
        self._loading = {role: AccessLog(imports=False) for role in job.sources}
        # By role: its key, or why it has none.
        self._keys: dict[str, list[KeyPart] | str] = {}
        # The roles whose policy may hold code other than a library's.
        self._custom: set[str] = set()
        # The files of the modules that were imported while the task was built or run.
        self._late_modules: set[str] = set()
        # The roles of which an entry has been replayed, and those of which it then differed.
        self._replayed: set[str] = set()
        self._stale: set[str] = set()

    def building(self) -> AbstractContextManager[None]:
        """Return the context in which the task is built."""
        return self._watching()

    def loading(self, role: str) -> AbstractContextManager[None]:
        """Return the context in which a player is loaded."""
        return self._loading[role].watching()

    def open(self, simulation: Simulation, drivers: Mapping[str, Driver], setup: Setup) -> Setup:
        """Work out each side's key.

        The setup that comes back says what cannot be cached by its nature. Workers may differ on any other cause, and
        must agree on the setup, so those go with each batch's diagnostics.
        """
        job, caching, files = self._job, self._caching, self._files
        policies = dict(setup.policies)
        self._custom = {role for role, source in job.sources.items() if is_custom(job, source, policies[role])}
        # Hashing imports the modules that functions would, and those may draw random numbers.
        with seeded_globals(0):
            fixtures = _attempt(partial(fixtures_part, caching, files))
            task = _attempt(partial(task_part, job, caching, simulation, files))
            sides = {
                role: _attempt(partial(self._player_part, role, drivers[role], policies[role])) for role in job.sources
            }
        for role in job.plan.checkpoints:
            parts = [(role, sides[role])]
            if ADVERSARY in sides:
                parts.append((ADVERSARY, sides[ADVERSARY]))
            parts += [(role, fixtures), (role, task)]
            if notice := self._set_key(role, parts):
                policies[role] = replace(policies[role], notices=(*policies[role].notices, notice))
        return replace(setup, policies=policies)

    def _set_key(self, role: str, parts: Sequence[tuple[str, KeyPart | _NoKey]]) -> Notice | None:
        """Note a side's key, or why it has none. Return a notice if it can never have one.

        Each part comes with the role to blame if it could not be made.
        """
        causes = [(owner, part) for owner, part in parts if isinstance(part, _NoKey)]
        if not causes:
            self._keys[role] = [part for _, part in parts if isinstance(part, KeyPart)]
            return None
        lasting = [(owner, cause) for owner, cause in causes if cause.lasting]
        culprit, cause = (lasting or causes)[0]
        why = cause.text
        if culprit == ADVERSARY:
            why = f"of its adversary: {why}"
        self._keys[role] = why
        if not lasting:
            return None
        return Notice(NOT_CACHED, self._not_cached_text(role, why))

    def _player_part(self, role: str, driver: Driver, setup: PolicySetup) -> KeyPart:
        source = self._job.sources[role]
        refuse_unkeyable(source)
        return policy_part(self._job, self._caching, source, driver, setup, self._loading[role], self._files)

    def run(
        self, spec: BatchSpec, simulate: Callable[[], Finished], replay: ReplayCheck | None, *, reuse: bool
    ) -> Finished:
        """Return a batch from the cache, or simulate and store it. `replay` checks the first entry of each side."""
        parts = self._keys[spec.role]
        environment = dict(os.environ)
        if isinstance(parts, str):
            with self._watching():
                rows, diagnostics = simulate()
            return rows, diagnostics._replace(not_cached=self._not_cached_text(spec.role, parts))
        key = self._key(spec, parts)
        entry = None
        if reuse and spec.role not in self._stale:
            entry = self._find(key, parts, environment)
        if entry is None or [row.number for row in entry.rows] != [*spec.numbers]:
            with self._watching():
                rows, diagnostics = simulate()
            return self._store(spec, rows, diagnostics, parts, environment)
        mark_used(self._caching.folder, key)
        if replay is None or spec.role in self._replayed:
            return entry.rows, entry.diagnostics
        return self._check_entry(spec, entry, simulate, replay, parts, environment)

    def _check_entry(
        self,
        spec: BatchSpec,
        entry: CacheEntry,
        simulate: Callable[[], Finished],
        replay: ReplayCheck,
        parts: Sequence[KeyPart],
        environment: Mapping[str, str],
    ) -> Finished:
        """Return a cached batch if it replays. If not, drop its side's entries and return the batch as it runs now."""
        self._replayed.add(spec.role)
        with self._watching():
            if check := replay(entry.rows, entry.diagnostics):
                return entry.rows, entry.diagnostics._replace(spot_checks=(*entry.diagnostics.spot_checks, check))
            # Episodes that share a random generator go differently alone, so only the whole batch can tell.
            rows, diagnostics = simulate()
        diagnostics = diagnostics._replace(spot_checks=(*diagnostics.spot_checks, SpotCheck(CACHED_EPISODES)))
        if are_same_rows(rows, entry.rows):
            return rows, diagnostics
        self._stale.add(spec.role)
        drop_entries(self._caching.folder, _side_digest(parts))
        rows, diagnostics = self._store(spec, rows, diagnostics, parts, environment)
        return rows, diagnostics._replace(notices=(*diagnostics.notices, self._stale_notice(spec.role)))

    def _key(self, spec: BatchSpec, parts: Sequence[KeyPart]) -> str:
        side = _side_digest(parts)
        return digest(side, read_generation(self._caching.folder, side), spec.settings_digest())

    def _stale_notice(self, role: str) -> Notice:
        return Notice(
            "stale cache",
            f"Cached episodes of {self._job.plan.checkpoints[role].label} went differently when they were run again, "
            "so they were dropped. The task, a rule or the policy reads something that the cache does not watch, or "
            "is not repeatable. A smaller change of that kind may go unseen: clear the cache whenever it changes.",
        )

    def _store(
        self,
        spec: BatchSpec,
        rows: list[EpisodeResult],
        diagnostics: BatchDiagnostics,
        parts: Sequence[KeyPart],
        environment: Mapping[str, str],
    ) -> Finished:
        key = self._key(spec, parts)
        try:
            write_entry(self._caching.folder, key, self._make_entry(spec.role, rows, diagnostics, parts, environment))
        except NotCached as error:
            return rows, diagnostics._replace(not_cached=self._not_cached_text(spec.role, str(error)))
        except (OSError, TypeError, ValueError) as error:
            why = f"{self._caching.folder} cannot be written to ({getattr(error, 'strerror', None) or error})"
            return rows, diagnostics._replace(not_cached=self._not_cached_text(spec.role, why))
        return rows, diagnostics

    @contextmanager
    def _watching(self) -> Iterator[None]:
        before = imported_modules()
        with self._running.watching():
            yield
        self._late_modules |= imported_modules().keys() - before.keys()

    def _find(self, key: str, parts: Sequence[KeyPart], environment: Mapping[str, str]) -> CacheEntry | None:
        entry = read_entry(self._caching.folder, key)
        try:
            self._refuse_changes(parts)
            if entry and entry.inputs == self._inputs_digest(entry.files, entry.variables, parts, environment):
                return entry
        except NotCached:
            pass
        return None

    def _make_entry(
        self,
        role: str,
        rows: list[EpisodeResult],
        diagnostics: BatchDiagnostics,
        parts: Sequence[KeyPart],
        environment: Mapping[str, str],
    ) -> CacheEntry:
        running = self._running
        if running.task_external_call:
            raise NotCached(f"the task or a rule {running.task_external_call}")
        # Two policies may share one connection, so it does not matter which of them made it.
        if running.policy_external_call and self._custom & {role, ADVERSARY}:
            raise NotCached(f"a policy {running.policy_external_call}")
        for module in self._late_modules:
            self._files.as_imported(module)
        files = sorted({*running.read, *self._late_modules})
        variables = sorted(running.variables)
        inputs = self._inputs_digest(files, variables, parts, environment)
        self._refuse_changes(parts)
        return CacheEntry(rows, diagnostics, files, variables, inputs)

    def _inputs_digest(
        self, files: Sequence[str], variables: Sequence[str], parts: Sequence[KeyPart], environment: Mapping[str, str]
    ) -> str:
        # The same code in another checkout would open that checkout's files, not these.
        places = None
        if files:
            places = [part.places for part in parts]
        contents = [self._files.content(path) for path in files]
        return digest(files, contents, places, {name: environment.get(name) for name in variables})

    def _refuse_changes(self, parts: Sequence[KeyPart]) -> None:
        """Raise `NotCached` if a file has changed since it was read or hashed."""
        for signatures in (self._running.read, *(part.signatures for part in parts)):
            for path, then in list(signatures.items()):
                if signature(path) != then:
                    raise NotCached(f"{self._files.shown(path)} changed during the run")

    def _not_cached_text(self, role: str, why: str) -> str:
        return f"{self._job.plan.checkpoints[role].label} is not cached, because {why}."


def _side_digest(parts: Sequence[KeyPart]) -> str:
    return digest([part.sha256 for part in parts])


def _attempt(make: Callable[[], KeyPart]) -> KeyPart | _NoKey:
    try:
        return make()
    except NotCached as error:
        return _NoKey(str(error), error.lasting)
    except Exception as error:
        # Hashing calls into the user's objects, which may raise anything.
        return _NoKey(f"its key could not be made ({type(error).__name__}: {error})", lasting=False)

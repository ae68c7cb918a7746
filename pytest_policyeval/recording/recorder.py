"""A worker's side of recording. Nothing that goes wrong here changes a verdict."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress

import numpy as np

from pytest_policyeval.recording.mcap.layouts import layouts
from pytest_policyeval.recording.mcap.writer import mcap_bytes
from pytest_policyeval.recording.video.render import Video, film
from pytest_policyeval.rollout.episode import Episode
from pytest_policyeval.rollout.loop import Heartbeat
from pytest_policyeval.rollout.runner import Runner
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import POLICY
from pytest_policyeval.schema.recordings import (
    RECORDINGS,
    ActionEffect,
    MeasureActionEffect,
    NotRecorded,
    Recorded,
    RecordEpisodes,
    Recording,
    RecordingJob,
    RecordingResult,
    file_name,
)

from .capture import Capture, CaptureObserver
from .clips import clip_of

# Wraps each replay, which runs the user's code and so may hang.
Timed = Callable[[], AbstractContextManager[object]]

# For a task with no control period.
_NOMINAL_STEP_SECONDS = 0.05
_CONTROL_EPISODES = 8
_SHARE_OF_TIMEOUT = 0.7
_WIDEST_SIGNAL = 32
_NOT_REPEATED = (
    "a replay did not repeat what was judged, and would have shown another episode. "
    "The policy or the task is not repeatable: look for an unseeded generator, or state with no reset()."
)


def do_recording_job(
    runner: Runner, chore: RecordingJob, heartbeat: Heartbeat, timed: Timed
) -> Iterator[RecordingResult]:
    if isinstance(chore, MeasureActionEffect):
        yield from _control(runner, heartbeat, timed)
        return
    name, role = chore.batch.evaluation, chore.batch.role
    waiting = {row.number: (row, reason) for row, reason in chore.episodes}
    why = _NOT_REPEATED
    try:
        takes = _retake(runner, chore, heartbeat, timed)
        seconds = runner.setup.task.dt or _NOMINAL_STEP_SECONDS
        films = film(runner.job, [(waiting[number][0], tape) for number, tape in takes.items()], seconds)
        for (number, tape), filmed in zip(takes.items(), films, strict=True):
            yield _recorded(name, role, *waiting[number], tape, filmed, seconds)
            del waiting[number]
    except Exception as error:
        why = f"recording failed with {type(error).__name__}: {str(error).splitlines()[0] if str(error) else ''}"
    yield from (NotRecorded(name, role, number, why) for number in waiting)


def _retake(runner: Runner, chore: RecordEpisodes, heartbeat: Heartbeat, timed: Timed) -> dict[int, Capture]:
    """Takes of the episodes whose replay has the digest that was judged."""
    width = runner.job.plan.batch
    takes: dict[int, Capture] = {}
    # Stepping only these rows is quicker. It is not the same where rows share a global generator.
    for alone in (True, False):
        rows = {row.number: row for row, _ in chore.episodes if row.number not in takes}
        if not rows:
            break
        taper = CaptureObserver({number % width: row.steps for number, row in rows.items()})
        with timed():
            episodes = runner.rerun(chore.batch, _bounded(runner, heartbeat), [taper], list(rows) if alone else None)
        for episode in episodes:
            if episode.number in rows and episode._outcome.digest == rows[episode.number].digest:
                takes[episode.number] = _with_signals(taper.takes[episode.number % width], episode)
    return takes


class _Enough(Exception):
    pass


def _bounded(runner: Runner, heartbeat: Heartbeat, steps: float = math.inf) -> Heartbeat:
    """Ends a replay after `steps`, and gives up on a slow one before --policy-timeout would end the whole run."""
    deadline = time.monotonic() + _SHARE_OF_TIMEOUT * (runner.job.settings.timeout or math.inf)
    taken = itertools.count(1)

    def beat(fraction: float) -> None:
        heartbeat(fraction)
        if time.monotonic() > deadline:
            raise TimeoutError("its replay came too near to --policy-timeout.")
        if next(taken) >= steps:
            raise _Enough

    return beat


def _with_signals(tape: Capture, episode: Episode) -> Capture:
    for name in episode.trace if len(tape.steps) > 1 else ():
        trace = np.asarray(episode.trace[name])
        if trace.dtype.kind in "fiub" and 0 < trace[0].size <= _WIDEST_SIGNAL:
            sampled = trace[np.array(tape.steps[1:]) - 1].astype(float)
            tape.signals[str(name)] = sampled if sampled.ndim == 1 else sampled.reshape(len(sampled), -1)
    return tape


def _recorded(
    name: str, role: str, row: EpisodeResult, reason: str, tape: Capture, filmed: Video, seconds: float
) -> Recorded:
    stem = f"{RECORDINGS}/{file_name(name)}-episode-{row.number}-{role}"
    about = {"evaluation": name, "role": role, "episode": str(row.number), "seed": str(row.seed), "digest": row.digest}
    files = {"mcap": (f"{stem}.mcap", mcap_bytes(row, tape, filmed.frames, seconds, about))}
    files |= {
        viewer: (f"{stem}.{viewer}.json", text) for viewer, text in layouts(row, tape, bool(filmed.frames)).items()
    }
    files |= {"mp4": (f"{stem}.mp4", filmed.mp4)} if filmed.mp4 else {}
    recording = Recording(role, row.number, reason, {kind: path for kind, (path, _) in files.items()}, filmed.missing)
    return Recorded(name, recording, clip_of(row, tape, filmed.frames, seconds), dict(files.values()))


def _control(runner: Runner, heartbeat: Heartbeat, timed: Timed) -> Iterator[ActionEffect]:
    plan = runner.job.plan
    spec = plan.batch_spec(POLICY, 0)
    numbers = spec.numbers[:_CONTROL_EPISODES]
    tapers = [CaptureObserver(dict.fromkeys(numbers, runner.setup.task.max_steps or 0)) for _ in range(2)]
    try:
        with timed():
            longest = max(each.steps for each in runner.rerun(spec, _bounded(runner, heartbeat), tapers[:1], numbers))
        with timed(), suppress(_Enough):
            runner.rerun(spec, _bounded(runner, heartbeat, longest), tapers[1:], numbers, noop=True)
        largest = max(
            float(np.abs(action).max(initial=0)) for tape in tapers[0].takes.values() for action in tape.actions
        )
        effect = _effect(*(list(taper.takes.values()) for taper in tapers))
    except Exception:
        # A task with its own act() may not take noop's zeros. The advice then does without.
        return
    if effect is not None:
        yield ActionEffect(plan.name, effect, largest)


def _effect(acting: Sequence[Capture], idle: Sequence[Capture]) -> float | None:
    """How far the policy's episodes stray from noop's, against how much noop's move and differ from each other."""
    strayed, still = [], []
    for ours, theirs in zip(acting, idle, strict=True):
        shared = sum(a == b for a, b in zip(ours.steps, theirs.steps, strict=False))
        first, second = (np.array(tape.poses or tape.observations)[:shared] for tape in (ours, theirs))
        strayed.append(first - second)
        still.append(second)
    scale = float(np.sqrt(np.concatenate(still).var(axis=0).sum()))
    effect = float(np.sqrt(np.square(np.concatenate(strayed)).mean(axis=0).sum()))
    return effect / scale if scale > 0 and len(np.concatenate(still)) > len(still) else None

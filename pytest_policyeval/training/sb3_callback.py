"""The callback that evaluates a model during Stable-Baselines3's `learn()`."""

import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_policyeval.base.atomic_write import replacing
from pytest_policyeval.base.errors import PolicyEvalError, import_extra
from pytest_policyeval.base.validation import MAX_RECORDED, whole_number
from pytest_policyeval.gates.evaluation import Evaluation
from pytest_policyeval.policies.loading.stamps import stamp
from pytest_policyeval.run.api.evaluate import evaluate
from pytest_policyeval.tasks.gymnasium.task import bank_of
from pytest_policyeval.tasks.open import as_task

from .monitor import Monitor

try:
    from stable_baselines3.common.callbacks import BaseCallback
except ModuleNotFoundError:
    # The class must be importable without the extra. Its constructor says what to install.
    if not TYPE_CHECKING:
        BaseCallback = object

_CHOSEN_ON_BANK = (
    "The best checkpoint is chosen on this task's stored starts, which no seed changes, so its rate on them will be "
    "overstated. Give the callback other starts than those that you report."
)
_MAX_INTERVAL = 10**15  # environment steps


class SB3Callback(BaseCallback):
    """A Stable-Baselines3 callback that evaluates the model as it trains.

    It logs `eval/success_rate`, `eval/ep_len_mean`, `eval/mean_reward` and, for a task with margins,
    `eval/safe_rate`.

    Args:
        task: The task to evaluate on.
        rules: A rule or a list of rules, which tell success from failure. A task with margins needs none.
        every: The interval between evaluations, in environment steps.
        best_path: Where to keep the checkpoint with the highest success rate. It is stamped, and its
            VecNormalize statistics are saved beside it.
        patience: How many evaluations in a row without a better one stop the training.
        seed: The evaluations' seed. The default is 1, so that the best checkpoint is not chosen on
            the episodes that a pytest run then reports.
        record_every: The interval between recorded evaluations, in environment steps. It needs
            `record_path`.
        record_path: The folder for recordings. Each is written with its reports to `step-N` there.
        record: How many episodes to record. They are the first ones, and start the same each time.
        **options: Further keywords for `evaluate`.

    Attributes:
        monitor: The `Monitor` of the success rate.
        evaluation: The latest evaluation, or None before the first.
    """

    def __init__(
        self,
        task: object,
        *,
        rules: Any = (),
        every: int = 10_000,
        best_path: str | os.PathLike[str] | None = None,
        patience: int | None = None,
        seed: int = 1,
        record_every: int | None = None,
        record_path: str | os.PathLike[str] | None = None,
        record: int = 3,
        **options: Any,
    ) -> None:
        import_extra("stable_baselines3", "sb3")
        super().__init__()
        self._task = as_task(task)
        if callable(rules):
            rules = [rules]
        self._options = {"rules": list(rules), "seed": seed, **options}
        if not (self._options["rules"] or self._task._may_have_margins):
            raise PolicyEvalError("SB3Callback needs a rule, or a task with margins, to tell success from failure.")
        if (record_every is None) != (record_path is None):
            raise PolicyEvalError("record_every and record_path go together: how often to record, and where to.")
        self._record_every = None
        if record_every is not None:
            self._record_every = whole_number(record_every, "record_every", 1, _MAX_INTERVAL)
        self._record_path = Path(record_path or "")
        self._record = whole_number(record, "record", 0, MAX_RECORDED)
        self._every = whole_number(every, "every", 1, _MAX_INTERVAL)
        self._best_path = None
        if best_path is not None:
            self._best_path = Path(os.fspath(best_path).removesuffix(".zip") + ".zip")
        if best_path is not None and bank_of(self._task):
            warnings.warn(_CHOSEN_ON_BANK, stacklevel=2)
        self.monitor = Monitor("eval/success_rate", mode="max", patience=patience)
        self.evaluation: Evaluation | None = None

    def _on_training_start(self) -> None:
        self._last_step = self.num_timesteps

    def _on_step(self) -> bool:
        """Evaluate if it is time to, and return whether training should go on."""
        evaluation_due = self._has_passed_multiple_of(self._every)
        recording_due = self._record_every is not None and self._has_passed_multiple_of(self._record_every)
        self._last_step = self.num_timesteps
        if not evaluation_due and not recording_due:
            return True

        options: dict[str, Any] = self._options | {"record": self._record}
        if recording_due:
            options["out"] = self._record_path / f"step-{self.num_timesteps}"
            options["record"] = range(self._record)
        evaluation = evaluate(self.model, self._task, **options)
        if not evaluation_due:
            return True

        self.evaluation = evaluation
        self._log(evaluation)
        improved = self.monitor.update({"eval": evaluation})
        if improved and self._best_path is not None:
            self._save(self._best_path)
        return not self.monitor.should_stop

    def _has_passed_multiple_of(self, interval: int) -> bool:
        # A vector environment advances by several steps at once, and may skip the multiple itself.
        return self.num_timesteps // interval > self._last_step // interval

    def _log(self, evaluation: Evaluation) -> None:
        self.logger.record("eval/success_rate", evaluation.success.rate)
        if "safe" in evaluation.metrics:
            self.logger.record("eval/safe_rate", evaluation.safe.rate)
        for key, name in (("ep_len_mean", "steps"), ("mean_reward", "total_reward")):
            if name in evaluation.metrics:
                self.logger.record(f"eval/{key}", evaluation.metrics[name].mean)
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)

    def _save(self, path: Path) -> None:
        """Save and stamp the model, with its observation statistics beside it."""
        path.parent.mkdir(parents=True, exist_ok=True)
        savers: dict[Path, Callable[[str], None]] = {path: self.model.save}
        vecnormalize_path = path.with_name(f"{path.stem}_vecnormalize.pkl")
        vecnormalize = self.model.get_vec_normalize_env()
        if vecnormalize is not None:
            savers[vecnormalize_path] = vecnormalize.save
        else:
            # An earlier run's statistics would be taken for this model's.
            vecnormalize_path.unlink(missing_ok=True)
        # safety-stable-baselines keeps a tensor environment's statistics in its outermost wrapper.
        tensornormalize_path = path.with_name(f"{path.stem}_tensornormalize.pt")
        env: Any = self.model.get_env()
        if "obs_mean" in vars(env):
            savers[tensornormalize_path] = env.save
        else:
            tensornormalize_path.unlink(missing_ok=True)
        # No file is replaced until all are written, so a job that is killed keeps its best checkpoint.
        with ExitStack() as drafts:
            for final, save in savers.items():
                draft = drafts.enter_context(replacing(final, sole_writer=True))
                save(str(draft))
        stamp(path, self._task)

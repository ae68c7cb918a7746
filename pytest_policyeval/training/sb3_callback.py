"""Evaluation during Stable-Baselines3's `learn()`."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_policyeval.base.atomic_write import replacing
from pytest_policyeval.base.errors import PolicyEvalError, import_extra
from pytest_policyeval.base.validation import MAX_RECORDED, whole_number
from pytest_policyeval.gates.evaluation import Evaluation
from pytest_policyeval.policies.loading.stamps import stamp
from pytest_policyeval.run.api.evaluate import evaluate
from pytest_policyeval.tasks.open import as_task

from .monitor import Monitor

try:
    from stable_baselines3.common.callbacks import BaseCallback
except ModuleNotFoundError:
    # The name must be importable without the extra. Making one names the extra.
    if not TYPE_CHECKING:
        BaseCallback = object


class SB3Callback(BaseCallback):
    """Every `every` environment steps, evaluates the model and logs `eval/success_rate`, `eval/ep_len_mean`,
    `eval/mean_reward` and, for a task with margins, `eval/safe_rate`.

    With `record_every` and `record_path`, an evaluation at that cadence also records its first `record` episodes, which
    start alike each time, and writes them with its reports to `record_path/step-N`.

    With `best_path`, the checkpoint with the highest success rate is kept there, stamped, with its VecNormalize
    statistics beside it. With `patience`, training stops after that many evaluations without a better one. Other
    keywords go to `evaluate`. The default `seed` is 1, so that the best is not chosen on the episodes that a pytest run
    then reports.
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
        self._options = {"rules": [rules] if callable(rules) else list(rules), "seed": seed, **options}
        if not (self._options["rules"] or self._task._may_have_margins):
            raise PolicyEvalError("SB3Callback needs a rule, or a task with margins, to tell success from failure.")
        if (record_every is None) != (record_path is None):
            raise PolicyEvalError("record_every and record_path go together: how often to record, and where to.")
        self._record_every = None if record_every is None else whole_number(record_every, "record_every", 1, 10**15)
        self._record_path = Path(record_path or "")
        self._record = whole_number(record, "record", 0, MAX_RECORDED)
        self._every = whole_number(every, "every", 1, 10**15)
        self._best_path = None if best_path is None else Path(os.fspath(best_path).removesuffix(".zip") + ".zip")
        self.monitor = Monitor("eval/success_rate", mode="max", patience=patience)
        #: The latest evaluation.
        self.evaluation: Evaluation | None = None

    def _on_training_start(self) -> None:
        self._last_step = self.num_timesteps

    def _on_step(self) -> bool:
        now, before = self.num_timesteps, self._last_step
        self._last_step = now
        due, records = (bool(every and now // every > before // every) for every in (self._every, self._record_every))
        if not (due or records):
            return True
        options: dict[str, Any] = self._options | {"record": self._record}
        if records:
            options |= {"out": self._record_path / f"step-{now}", "record": range(self._record)}
        evaluation = evaluate(self.model, self._task, **options)
        if not due:
            return True
        self.evaluation = evaluation
        self.logger.record("eval/success_rate", evaluation.success.rate)
        if "safe" in evaluation.metrics:
            self.logger.record("eval/safe_rate", evaluation.safe.rate)
        for key, name in (("ep_len_mean", "steps"), ("mean_reward", "total_reward")):
            if name in evaluation.metrics:
                self.logger.record(f"eval/{key}", evaluation.metrics[name].mean)
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)
        if self.monitor.update({"eval": evaluation}) and self._best_path is not None:
            self._save(self._best_path)
        return not self.monitor.should_stop

    def _save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        savers = {path: self.model.save}
        beside = path.with_name(f"{path.stem}_vecnormalize.pkl")
        if (statistics := self.model.get_vec_normalize_env()) is not None:
            savers[beside] = statistics.save  # type: ignore[assignment]
        else:
            # An earlier run's statistics would be taken for this model's.
            beside.unlink(missing_ok=True)
        # safety-stable-baselines keeps a tensor environment's statistics in its outermost wrapper.
        beside = path.with_name(f"{path.stem}_tensornormalize.pt")
        env: Any = self.model.get_env()
        if "obs_mean" in vars(env):
            savers[beside] = env.save
        else:
            beside.unlink(missing_ok=True)
        # A job that is killed while saving keeps the best checkpoint so far.
        with ExitStack() as drafts:
            for final, save in savers.items():
                save(str(drafts.enter_context(replacing(final, sole_writer=True))))
        stamp(path, self._task)

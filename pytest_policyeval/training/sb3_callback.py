"""Evaluation during Stable-Baselines3's `learn()`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..evaluation.gates import Evaluation
from ..policies.stamps import stamp
from ..records.errors import PolicyEvalError, import_extra
from ..records.limits import whole_number
from ..tasks.opening import as_task
from .evaluate import evaluate
from .monitor import Monitor

try:
    from stable_baselines3.common.callbacks import BaseCallback
except ModuleNotFoundError:
    # The name must be importable without the extra. Making one names the extra.
    if not TYPE_CHECKING:
        BaseCallback = object


class SB3Callback(BaseCallback):
    """Every `every` environment steps, evaluates the model and logs `eval/success_rate`, `eval/ep_len_mean` and
    `eval/mean_reward`.

    With `best_path`, the checkpoint with the highest success rate is kept there, stamped, with its VecNormalize
    statistics beside it. With `patience`, training stops after that many evaluations without a better one. Other
    keywords go to `evaluate`. The default `seed` is 1, so that the best is not chosen on the episodes that a pytest run
    then reports.
    """

    def __init__(
        self,
        task: object,
        *,
        rules: Any,
        every: int = 10_000,
        best_path: str | os.PathLike[str] | None = None,
        patience: int | None = None,
        seed: int = 1,
        **options: Any,
    ) -> None:
        import_extra("stable_baselines3", "sb3")
        super().__init__()
        self._task = as_task(task)
        self._options = {"rules": [rules] if callable(rules) else list(rules), "seed": seed, **options}
        if not self._options["rules"]:
            raise PolicyEvalError("SB3Callback needs at least one rule, to tell success from failure.")
        self._every = whole_number(every, "every", 1, 10**15)
        self._best_path = None if best_path is None else Path(os.fspath(best_path).removesuffix(".zip") + ".zip")
        self.monitor = Monitor("eval/success_rate", mode="max", patience=patience)
        #: The latest evaluation.
        self.evaluation: Evaluation | None = None

    def _on_training_start(self) -> None:
        self._periods = self.num_timesteps // self._every

    def _on_step(self) -> bool:
        if self.num_timesteps // self._every == self._periods:
            return True
        self._periods = self.num_timesteps // self._every
        evaluation = self.evaluation = evaluate(self.model, self._task, **self._options)
        self.logger.record("eval/success_rate", evaluation.success.rate)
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
        # A job that is killed while saving keeps the best checkpoint so far.
        drafts = {final: final.with_name(f".{final.name}") for final in savers}
        for final, save in savers.items():
            save(str(drafts[final]))
        for final, draft in drafts.items():
            draft.replace(final)
        stamp(path, self._task)

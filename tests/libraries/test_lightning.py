"""Checkpoints saved by Lightning, against the actions of the models that it trained."""

import copy
import os
import shutil

import numpy as np
import pytest
import torch
from toys import Slider

from pytest_policyeval import Checkpoint, PolicyEvalError, load_policy

lightning = pytest.importorskip("lightning", minversion="2.6")

from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint, WeightAveraging  # noqa: E402

OBSERVATIONS = torch.linspace(-2, 2, 10).reshape(5, 2)
# One for each epoch. The best is neither the first nor the last.
LOSSES = (0.5, 0.1, 0.3, 0.2)


class Cloner(lightning.LightningModule):
    def __init__(self, width=8, extra=None):
        super().__init__()
        layers = torch.nn.Linear(2, width), torch.nn.BatchNorm1d(width), torch.nn.Tanh(), torch.nn.Linear(width, 1)
        self.net = torch.nn.Sequential(*layers)
        self.history = []

    def forward(self, observation):
        return self.net(observation)

    def training_step(self, batch, index):
        self.log("loss", LOSSES[self.current_epoch], on_step=False, on_epoch=True)
        return (self(batch) - batch[:, :1]).square().mean()

    def on_train_epoch_end(self):
        self.history.append(actions_of(self.net))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2)]


class Remembering(Cloner):
    def __init__(self, width=8, extra=None):
        super().__init__(width)
        self.save_hyperparameters()


class SavesEachEpoch(lightning.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.save_checkpoint(f"{trainer.default_root_dir}/during.ckpt")


class LeavesAMark:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def actions_of(module):
    return copy.deepcopy(module).eval()(OBSERVATIONS).detach().numpy()


def train(folder, *callbacks, model=Cloner, epochs=4, seed=0):
    torch.manual_seed(seed)
    module = model()
    trainer = lightning.Trainer(
        default_root_dir=folder,
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=any(isinstance(callback, ModelCheckpoint) for callback in callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, torch.utils.data.DataLoader(torch.randn(24, 2), batch_size=8))
    return trainer, module


def load(file):
    module = Cloner()
    module.load_state_dict(file.state_dict())
    return module


def assert_acts(reference, expected, weights="raw", **options):
    policy = load_policy(Checkpoint(reference, weights=weights), Slider(), load=load, device="cpu", **options)
    np.testing.assert_allclose(policy(OBSERVATIONS.numpy()), expected, rtol=0, atol=1e-5)


def assert_refused(reference, message, weights="raw"):
    with pytest.raises(PolicyEvalError, match=message):
        load_policy(Checkpoint(reference, weights=weights), Slider(), load=load)


def with_hyperparameters():
    return Remembering(extra={"rate": np.float64(0.1), "layers": (8, 8), "ema": {"mean": torch.zeros(2)}})


MODELS = pytest.mark.parametrize("model", [Cloner, with_hyperparameters])


@MODELS
@pytest.mark.parametrize("weights_only", [False, True])
def test_a_plain_checkpoint_has_raw_weights_only(tmp_path, model, weights_only):
    trainer, module = train(tmp_path, model=model)
    trainer.save_checkpoint(tmp_path / "a.ckpt", weights_only=weights_only)
    assert_acts(tmp_path / "a.ckpt", actions_of(module))
    assert_refused(tmp_path / "a.ckpt", "no EMA weights", "ema")


@MODELS
@pytest.mark.parametrize("averaging", [WeightAveraging, lambda: EMAWeightAveraging(decay=0.8)], ids=["swa", "ema"])
def test_raw_and_averaged_weights_are_told_apart(tmp_path, model, averaging):
    _, module = train(tmp_path, averaging(), SavesEachEpoch(), model=model)
    # When training ends, Lightning gives the module the averaged weights.
    raw, averaged = module.history[-1], actions_of(module)
    assert np.abs(raw - averaged).max() > 0.01
    assert_acts(tmp_path / "during.ckpt", raw)
    assert_acts(tmp_path / "during.ckpt", averaged, "ema")


def test_a_checkpoint_saved_after_training_holds_the_average_as_both(tmp_path):
    trainer, module = train(tmp_path, EMAWeightAveraging(decay=0.8))
    trainer.save_checkpoint(tmp_path / "after.ckpt")
    assert_acts(tmp_path / "after.ckpt", actions_of(module))
    assert_acts(tmp_path / "after.ckpt", actions_of(module), "ema")


def test_an_average_that_has_not_begun_is_refused(tmp_path):
    _, module = train(tmp_path, EMAWeightAveraging(update_starting_at_step=1000), SavesEachEpoch())
    assert_acts(tmp_path / "during.ckpt", module.history[-1])
    assert_refused(tmp_path / "during.ckpt", "before weight averaging began", "ema")


@pytest.mark.parametrize(
    "options",
    [
        {"save_top_k": -1},
        {"save_top_k": 2, "save_last": True},
        {"save_top_k": 3, "save_last": "link"},
        {"save_top_k": -1, "filename": "{loss:.2f}"},
        {"save_top_k": 2, "filename": "best-{epoch}"},
    ],
    ids=str,
)
def test_best_and_latest_in_a_folder_that_was_moved(tmp_path, options):
    _, module = train(tmp_path / "trained", ModelCheckpoint(monitor="loss", **options))
    run = shutil.move(tmp_path / "trained", tmp_path / "run")
    assert_acts(f"{run}:best", module.history[1])
    assert_acts(f"{run}:latest", module.history[3])


def test_latest_is_the_highest_step_whichever_callback_saved_it(tmp_path):
    _, module = train(tmp_path, ModelCheckpoint(), ModelCheckpoint(monitor="loss", save_last=True, filename="top"))
    assert_acts(f"{tmp_path}:best", module.history[1])
    assert_acts(f"{tmp_path}:latest", module.history[3])


def test_best_is_known_when_two_callbacks_save_at_the_last_step(tmp_path):
    callbacks = ModelCheckpoint(filename="a"), ModelCheckpoint(monitor="loss", save_top_k=2, filename="b{epoch}")
    _, module = train(tmp_path, *callbacks, epochs=2)
    assert_acts(f"{tmp_path}:best", module.history[1])
    assert_refused(f"{tmp_path}:latest", "could be any of")


def test_without_a_monitor_nothing_is_best(tmp_path):
    _, module = train(tmp_path, ModelCheckpoint())
    assert_acts(f"{tmp_path}:latest", module.history[3])
    assert_refused(f"{tmp_path}:best", "needs a monitor")


def test_two_rankings_that_disagree_are_refused(tmp_path):
    lowest = ModelCheckpoint(monitor="loss", filename="low")
    train(tmp_path, lowest, ModelCheckpoint(monitor="loss", mode="max", filename="high"))
    assert_refused(f"{tmp_path}:best", "could be any of .*high.ckpt.*low.ckpt")


def test_a_deleted_best_is_not_replaced_by_the_next(tmp_path):
    trainer, _ = train(tmp_path, ModelCheckpoint(monitor="loss", save_top_k=-1))
    os.remove(trainer.checkpoint_callback.best_model_path)
    assert_refused(f"{tmp_path}:best", "epoch=1-step=6.ckpt, which is not in")


@pytest.mark.parametrize("second", ["one", "two"])
@pytest.mark.parametrize("which", ["best", "latest"])
def test_two_runs_are_not_mixed(tmp_path, second, which):
    train(tmp_path / "one", ModelCheckpoint(monitor="loss"))
    train(tmp_path / second, ModelCheckpoint(monitor="loss"), epochs=1, seed=1)
    assert_refused(f"{tmp_path}:{which}", "several runs")


def test_a_half_written_checkpoint_is_not_passed_over(tmp_path):
    train(tmp_path, ModelCheckpoint(save_top_k=-1))
    newest = tmp_path / "checkpoints/epoch=3-step=12.ckpt"
    newest.write_bytes(newest.read_bytes()[:2000])
    assert_refused(f"{tmp_path}:latest", "epoch=3-step=12.ckpt.*still being written")


def test_choosing_a_checkpoint_runs_no_pickled_code(tmp_path):
    mark = tmp_path / "mark"

    class Marking(Cloner):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["extra"] = LeavesAMark(mark)

    _, module = train(tmp_path, ModelCheckpoint(monitor="loss", save_top_k=-1), model=Marking)
    assert_refused(f"{tmp_path}:best", "epoch=1-step=6.ckpt.*--policy-trust")
    assert not mark.exists()
    assert_acts(f"{tmp_path}:best", module.history[1], trust=True)
    assert mark.exists()

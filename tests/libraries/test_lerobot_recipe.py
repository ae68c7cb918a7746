"""A run of lerobot-train on PushT, against the episodes of lerobot-eval: tox -e lerobot-current."""

import json
import os
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from recipes import recipe

pytest.importorskip("lerobot", minversion="0.7")
pytest.importorskip("gym_pusht")

from lerobot.datasets import LeRobotDataset

RECIPE = recipe("LeRobot on PushT")
EPISODES = 8
# LeRobot tracks and uploads runs unless it is told not to.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "SDL_VIDEODRIVER": "dummy"}
TRAINING = """
    --trackio.enable=false --policy.push_to_hub=false --policy.device=cpu --num_workers=0
    --steps=4 --save_freq=2 --batch_size=2 --ema.type=warmup --policy.optimizer_lr=0.003
    --policy.type=act --policy.pretrained_backbone_weights=null --policy.chunk_size=8 --policy.n_action_steps=7
    --policy.dim_model=16 --policy.n_heads=2 --policy.dim_feedforward=16
    --policy.n_encoder_layers=1 --policy.n_vae_encoder_layers=1
"""


def lerobot(script, folder, *arguments):
    command = [sys.executable, "-m", f"lerobot.scripts.lerobot_{script}", *arguments]
    subprocess.run(command, cwd=folder, env=os.environ | OFFLINE | {"HF_HOME": str(folder / "hub")}, check=True)


def record_random_pushes(root):
    position = {"dtype": "float32", "shape": (2,), "names": ["x", "y"]}
    image = {"dtype": "image", "shape": (96, 96, 3), "names": ["height", "width", "channels"]}
    features = {"observation.image": image, "observation.state": position, "action": position}
    dataset = LeRobotDataset.create("local/pushes", fps=10, features=features, root=root, use_videos=False)
    with gymnasium.make("gym_pusht/PushT-v0", obs_type="pixels_agent_pos") as env:
        observation, _ = env.reset(seed=0)
        for action in np.random.default_rng(0).uniform(0, 512, (20, 2)).astype(np.float32):
            state = observation["agent_pos"].astype(np.float32)
            frame = {"observation.image": observation["pixels"], "observation.state": state, "action": action}
            dataset.add_frame(frame | {"task": "push"})
            observation, *_ = env.step(action)
    dataset.save_episode()
    dataset.finalize()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lerobot")
    record_random_pushes(folder / "data")
    dataset = ("--dataset.repo_id=local/pushes", "--dataset.root=data")
    lerobot("train", folder, *dataset, "--output_dir=run", *TRAINING.split())
    return folder / "run"


def lerobots_results(model, folder):
    episodes = (f"--eval.n_episodes={EPISODES}", f"--eval.batch_size={EPISODES}", "--eval.use_async_envs=false")
    output = folder / model.name
    lerobot(
        "eval", folder, f"--policy.path={model}", "--env.type=pusht", "--seed=0", f"--output_dir={output}", *episodes
    )
    (task,) = json.loads((output / "eval_info.json").read_text())["per_task"]
    return task["metrics"]


def test_raw_and_averaged_weights_give_the_episodes_of_lerobot_eval(project, run, tmp_path):
    project.write("test_pusht.py", RECIPE)
    sides = (f"--policy={run}:latest", f"--compare={run}:latest,weights=ema")
    assert project.run(*sides, f"--episodes={EPISODES}", f"--policy-batch={EPISODES}", **OFFLINE).code == 0
    returns = {}
    for role, name in (("policy", "pretrained_model"), ("baseline", "pretrained_model_ema")):
        expected = lerobots_results(run / "checkpoints" / "last" / name, tmp_path)
        rows = [row for row in project.rows() if row["role"] == role]
        returns[role] = [float(row["total_reward"]) for row in rows]
        assert returns[role] == pytest.approx(expected["sum_rewards"], rel=1e-5)
        assert [row["success"] == "true" for row in rows] == expected["successes"]
    # Otherwise the returns would not depend on the policy's actions.
    assert returns["policy"] != pytest.approx(returns["baseline"], rel=1e-3)
    # PushT is not a MuJoCo simulation.
    assert [notice["kind"] for notice in project.evaluation()["notices"]] == ["state not checked"]

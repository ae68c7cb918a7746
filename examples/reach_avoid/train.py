"""Train the example's checkpoints: `python train.py`, about two minutes on one core.

The puck is a double integrator, so its episodes can be differentiated. pilot.pt is trained against a wind that learns
with it, and its value function is a cautious estimate of the reach-avoid payoff in that wind. storm.pt is held out:
it is trained afterwards, from other weights, against the finished pilot.
"""

import argparse
import io
import warnings
import zipfile
from pathlib import Path
from types import SimpleNamespace

import torch
from puck import Puck

from pytest_policyeval import evaluate, stamp

TASK, STEPS, DT, THRUST_NEWTONS = Puck(), 80, 0.05, 2.0
# The value should be too high at about this share of starts.
OPTIMISM = 0.1


def network(outputs, *last):
    linear, tanh = torch.nn.Linear, torch.nn.Tanh
    return torch.nn.Sequential(linear(4, 64), tanh(), linear(64, 64), tanh(), linear(64, outputs), *last)


class Pilot(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = network(2, torch.nn.Tanh()), network(1)

    def forward(self, observation):
        return self.actor(observation)

    @torch.jit.export
    def value(self, observation):
        return self.critic(observation)[:, 0]


def starts(count):
    low, high = torch.tensor(TASK.lowest_start), torch.tensor(TASK.highest_start)
    return low + (high - low) * torch.rand(count, 4)


def play(pilot, wind, state):
    """The margins g and l after each step, with MuJoCo's semi-implicit Euler steps."""
    places = []
    for _ in range(STEPS):
        speed = state[:, 2:] + DT * (THRUST_NEWTONS * pilot(state) + TASK.wind_newtons * wind(state))
        state = torch.cat([state[:, :2] + DT * speed, speed], dim=1)
        places.append(state[:, :2])
    return [each.reshape(STEPS, -1) for each in TASK.margins(SimpleNamespace(xp=torch, qpos=torch.cat(places)))]


def cost(safety, target):
    return (3 * torch.sigmoid(-safety.amin(dim=0) / 0.06) - target[STEPS // 2 :].mean(dim=0)).mean()


def compete(pilot, wind, updates, *, pilot_learns):
    groups = [{"params": list(wind.parameters()), "maximize": True}]
    groups += [{"params": list(pilot.actor.parameters())}] if pilot_learns else []
    optimizer = torch.optim.Adam(groups, lr=5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    for _ in range(updates):
        optimizer.zero_grad()
        cost(*play(pilot, wind, starts(256))).backward()
        for group in groups:
            torch.nn.utils.clip_grad_norm_(group["params"], 1.0)
        optimizer.step()
        schedule.step()


def fit_value(pilot, wind, updates):
    with torch.no_grad():
        safety, target = play(pilot, wind, states := starts(20_000))
        payoff = torch.minimum(safety.amin(dim=0), target.amax(dim=0))
    optimizer = torch.optim.Adam(pilot.critic.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    for rows in torch.randint(len(states), (updates, 512)):
        error = payoff[rows] - pilot.value(states[rows])
        optimizer.zero_grad()
        torch.maximum(OPTIMISM * error, (OPTIMISM - 1) * error).mean().backward()
        optimizer.step()
        schedule.step()


def save(module, path):
    with warnings.catch_warnings(action="ignore"):
        scripted = zipfile.ZipFile(io.BytesIO(torch.jit.script(module).save_to_buffer()))
    with zipfile.ZipFile(path, "w") as file:
        # Without the debug records, which hold paths on the machine that trained it.
        for name in (name for name in scripted.namelist() if not name.endswith(".debug_pkl")):
            file.writestr(zipfile.ZipInfo(name), scripted.read(name))
    stamp(path, TASK)


def train(folder, updates):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    pilot, wind, storm = Pilot(), network(2, torch.nn.Tanh()), network(2, torch.nn.Tanh())
    compete(pilot, wind, updates, pilot_learns=True)
    fit_value(pilot, wind, 5 * updates)
    compete(pilot, storm, updates // 2, pilot_learns=False)
    save(pilot, folder / "pilot.pt")
    save(storm, folder / "storm.pt")
    evaluation = evaluate(pilot, TASK, adversary=storm, episodes=1000, batch=250, seed=1)
    print(f"in the storm: safe in {evaluation.safe}, precision {evaluation.certificate.precision}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent, help="the folder for the checkpoints")
    parser.add_argument("--updates", type=int, default=800)
    arguments = parser.parse_args()
    train(arguments.out, arguments.updates)

"""Control steps a second on the warp engine, beside bare MuJoCo Warp and the CPU engine.

Bare Warp replays the controls of our episodes from one captured graph, and does nothing else. Its arrays and its
graph are already built, while ours are timed with their set-up.
"""

import argparse
import warnings
from functools import partial

import mujoco
import mujoco_warp as mjw
import torch
import warp as wp
from contenders import endless
from tapes import ours, tapes_of
from turns import print_head, print_row, rates_in_turns, ratios, with_spread

from pytest_policyeval.tasks.mujoco.warp.unsupported import buffer_sizes

# The size of each task's observations.
TASKS = {"InvertedPendulum": 4, "HalfCheetah": 17, "Ant": 105}
_MOST_ON_CPU = 256
_RATIOS = (
    ("warp engine", "bare MuJoCo Warp"),
    ("warp engine, deterministic", "warp engine"),
    ("warp engine", "CPU engine"),
)


def network_for(name, model, device):
    torch.manual_seed(0)
    first, second, last = (torch.nn.Linear(*sizes) for sizes in ((TASKS[name], 64), (64, 64), (64, model.nu)))
    return torch.nn.Sequential(first, torch.nn.Tanh(), second, torch.nn.Tanh(), last).to(device)


def bare_warp(tape, task, model, device):
    with wp.ScopedDevice(device):
        warp_model = mjw.put_model(model)
        warp_model.opt.warn_overflow = False
        data = mjw.make_data(model, nworld=len(tape.qpos), **buffer_sizes(model))
        with wp.ScopedCapture() as capture:
            mjw.step(warp_model, data)
    qpos, qvel, *controls = (wp.from_torch(each.contiguous()) for each in (tape.qpos, tape.qvel, *tape.controls))

    def run():
        with wp.ScopedDevice(device):
            mjw.reset_data(warp_model, data)
            wp.copy(data.qpos, qpos)
            wp.copy(data.qvel, qvel)
            for control in controls:
                wp.copy(data.ctrl, control)
                for _ in range(task.substeps):
                    wp.capture_launch(capture.graph)
            wp.synchronize_device()
        return data.nworld * len(controls)

    return run


def rates_of(name, arguments):
    task, model = endless(name, arguments.steps)
    network = network_for(name, model, arguments.device)
    on_warp = {"width": arguments.batch, "engine": "warp", "device": arguments.device}
    (tape,) = tapes_of(network, task, warp_deterministic=False, **on_warp)
    contenders = {
        "bare MuJoCo Warp": bare_warp(tape, task, model, arguments.device),
        "warp engine": partial(ours, network, task, warp_deterministic=False, **on_warp),
        "warp engine, deterministic": partial(ours, network, task, warp_deterministic=True, **on_warp),
        "CPU engine": partial(ours, network_for(name, model, "cpu"), task, min(arguments.batch, _MOST_ON_CPU)),
    }
    # This turn compiles kernels.
    rates_in_turns(contenders, 1)
    return rates_in_turns(contenders, arguments.turns)


def main(arguments):
    # Each task is printed as it ends, so that a run which is cut short keeps its figures.
    for name in arguments.task or TASKS:
        rates = rates_of(name, arguments)
        print_head(f"{name} on {arguments.device}, batch {arguments.batch:,}", ["steps a second, or ratio"])
        for contender, each in rates.items():
            print_row(contender, [with_spread(each, 0)])
        for first, second in _RATIOS:
            print_row(f"{first} / {second}", [with_spread(ratios(rates[first], rates[second]), 2)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu tries this program without a GPU")
    parser.add_argument("--batch", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--task", action="append", choices=list(TASKS))
    warnings.simplefilter("ignore")
    mujoco.set_mju_user_warning(lambda text: None)
    wp.config.log_level = wp.LOG_WARNING
    main(parser.parse_args())

"""Ranks that are given different arguments end together, and none waits for the others."""

import json
import shutil
import subprocess
import sys

from harness import SUPPORT, environment
from training_runs import write_run

RANKS = """
import datetime, json, pathlib, sys, torch.distributed as dist
from toys import Slider, Solves
from training_runs import Constant, Reach, reaches
from pytest_policyeval import PolicyEvalError, evaluate

rank = int(sys.argv[1])
first = rank == 0
limit = datetime.timedelta(seconds=90)
dist.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2, timeout=limit)

def forward(episode):
    episode.check("forward", episode.final["v"] > 0)

def reads_on_one_rank(evaluation):
    if first:
        evaluation.success

def fails_on_one_rank(evaluation):
    assert first

def breaks_on_one_rank(evaluation):
    1 / first

cases = {
    "bad argument": dict(episodes=20 if first else 0),
    "gate": dict(require_success=0.9 if first else None),
    "verify": dict(verify=first),
    "reads": dict(early_stop=True, require_success=0.1, gates=[reads_on_one_rank]),
    "fails": dict(gates=[fails_on_one_rank]),
    "breaks": dict(gates=[breaks_on_one_rank]),
    "out": dict(out="out" if first else None, traces=True),
    "traces": dict(out="traces", traces=first),
}
ends = {}
for name, keywords in cases.items():
    try:
        keywords = {"episodes": 20, "batch": 5, "record": 0, **keywords}
        ends[name] = evaluate(Solves(15), Slider(), rules=forward, **keywords).success.rate
    except (PolicyEvalError, ZeroDivisionError) as error:
        ends[name] = str(error)

options = {"rules": reaches, "load": Constant, "episodes": 20, "batch": 5, "record": 0}
chosen = evaluate(None, Reach(), select="run", budget=100, out="chosen", **options)
dist.barrier()
compared = evaluate("run/model_0.pt", Reach(), compare="chosen/report.json", **options)
ends["stored"] = [chosen.success.rate, compared.success.rate, compared.baseline.success.rate]
print(json.dumps(ends))
dist.destroy_process_group()
"""


def test_ranks_that_differ_all_end_in_the_same_way(project):
    project.write("ranks.py", RANKS)
    shutil.copy(SUPPORT / "training_runs.py", project.path)
    write_run(project.path / "run", [-1, 2, -1])
    store = (project.path / "store").as_uri()
    variables = environment(GLOO_SOCKET_IFNAME="lo")
    processes = [
        subprocess.Popen(
            [sys.executable, "ranks.py", rank, store], cwd=project.path, env=variables, stdout=subprocess.PIPE
        )
        for rank in ("0", "1")
    ]
    for process in processes:
        ends = json.loads(process.communicate(timeout=200)[0])
        assert "episodes must be" in ends["bad argument"]
        assert "division by zero" in ends["breaks"]
        for case in ("gate", "verify", "reads", "fails"):
            assert "the ranks disagree" in ends[case]
        assert ends["out"] == ends["traces"] == 0.75
        assert ends["stored"] == [1, 0, 1]
    for folder in ("out", "traces"):
        assert len(list((project.path / folder).rglob("result.json"))) == 20

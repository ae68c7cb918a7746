"""What must miss the cache, and what must not. Each run imports the project anew, as a new process would."""

import dataclasses
import errno
import hashlib
import importlib
import json
import math
import os
import pickle
import shutil
import socket
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import cloudpickle
import gymnasium
import numpy as np
import pytest
import torch
from policy_server import packed, server
from toys import SLIDER

from pytest_policyeval.cache.batch_cache import BatchCache
from pytest_policyeval.cache.entries import CacheEntry, read_entry, write_entry
from pytest_policyeval.cache.keys import Caching
from pytest_policyeval.policies.formats.checkpoint_file import LoadSettings
from pytest_policyeval.policies.references.resolve import locate
from pytest_policyeval.results.cost import cost_of
from pytest_policyeval.rollout.job import Job
from pytest_policyeval.rollout.rules import Rule
from pytest_policyeval.rollout.runner import Runner
from pytest_policyeval.schema.plan import EvaluationPlan
from pytest_policyeval.tasks.open import as_task

MODEL = """
<mujoco>
  <option timestep="0.1" gravity="0 0 0"/>
  <asset><mesh name="block" file="block.obj"/></asset>
  <worldbody><body><joint name="rail" type="slide" axis="1 0 0"/><geom type="mesh" mesh="block"/></body></worldbody>
  <include file="motor.xml"/>
</mujoco>
"""
FILES = {
    "model.xml": MODEL,
    "motor.xml": '<mujoco><actuator><motor joint="rail" gear="1"/></actuator></mujoco>',
    "block.obj": "v 0 0 0\nv 0.2 0 0\nv 0 0.2 0\nv 0 0 0.2\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n",
    "helper.py": "def far(x):\n    return x > 0.5\n",
    "new.txt": "1.0",
    "old.txt": "-1.0",
    "task.py": """
        import json, os
        from pathlib import Path
        import numpy as np
        from pytest_policyeval import MujocoTask

        HERE = Path(__file__).parent

        class Block(MujocoTask):
            model = HERE / "model.xml"
            time_limit = 0.3
            splits = ("near",)
            spread = 1.0

            def reset(self, sim):
                sim.qpos[:] = sim.rng.uniform(0, self.spread, 1)

            def observe(self, sim):
                return sim.qpos

            def signals(self, sim):
                return {"x": sim.qpos[:, 0]}

            def disturb(self, sim, action):
                sim.ctrl[:] += action
    """,
    "main.py": """
        import helper
        from task import *

        task = Block()

        def rule(episode):
            episode.check("far", helper.far(episode.final["x"]))

        def load(file):
            push = float(file.path.read_text())
            return lambda observation, deterministic=True: np.full((len(observation), 1), push)
    """,
}


@dataclasses.dataclass
class Ran:
    rows: dict
    diagnostics: dict
    setup: object

    def cached(self, role="policy"):
        return [of_batch.cached for of_batch in self.diagnostics[role]]

    def why(self, role="policy"):
        return self.diagnostics[role][-1].not_cached


class Bench:
    def __init__(self, root, patch):
        self.root, self.folder, self.patch = root / "checkout", root / "cache", patch
        for name, text in FILES.items():
            self.write(name, text)
        self.enter(self.root)

    def enter(self, root):
        self.forget()
        self.root = root
        self.patch.chdir(root)
        self.patch.syspath_prepend(root)

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(textwrap.dedent(text))

    def add(self, text):
        with open(self.root / "main.py", "a") as file:
            file.write("\n" + textwrap.dedent(text) + "\n")

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        (self.root / name).write_text(text.replace(old, new))
        if name.endswith(".obj"):
            # Within one process, MuJoCo reads a mesh again only if its time differs by a whole second.
            os.utime(self.root / name, (time.time() + 2,) * 2)

    def forget(self, keep=None):
        for name, module in list(sys.modules.items()):
            if name != keep and str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(self.root)):
                del sys.modules[name]
        gymnasium.registry.pop("Bench-v0", None)
        importlib.invalidate_caches()

    def job(self, policy="new.txt", *, baseline=None, adversary=None, trust=False, fixtures=None, **changes):
        self.forget(keep=getattr(policy, "__module__", None))
        caching = Caching(self.folder, self.root, fixtures=fixtures or {}, since=time.time())
        main = importlib.import_module("main")
        task, sides = as_task(main.task), {"policy": policy, "baseline": baseline, "adversary": adversary}
        sources = {role: locate(value, self.root, task.name) for role, value in sides.items() if value is not None}
        plans = {role: source.plan for role, source in sources.items()}
        against = plans.pop("adversary", None)
        plan = EvaluationPlan("name", task.name, 2, 2, 0, ("rule",), plans, adversary=against)
        plan = dataclasses.replace(plan, **changes)
        settings = LoadSettings(trust=trust, sampled=plan.actions == "sampled")
        return Job(
            plan, task, sources, [Rule("rule", main.rule)], settings, 1, main.load, partial(BatchCache, caching=caching)
        )

    def run(self, *arguments, **keywords):
        return finish(self.job(*arguments, **keywords))

    def fresh(self, *arguments, **keywords):
        """The rows that a run with no cache gives."""
        return finish(dataclasses.replace(self.job(*arguments, **keywords), cache=None)).rows

    def misses_after(self, change, *arguments, **keywords):
        """It hits until the change, which alters the rows, and then gives the new ones."""
        first, second = self.run(*arguments, **keywords), self.run(*arguments, **keywords)
        assert (first.why(), first.cached(), second.cached()) == (None, [False], [True])
        assert second.rows == first.rows
        change()
        third = self.run(*arguments, **keywords)
        assert third.cached() == [False]
        assert third.rows != first.rows


def finish(job):
    rows, diagnostics = ({role: [] for role in job.plan.checkpoints} for _ in range(2))
    with closing(Runner(job)) as runner:
        for spec in job.plan.batches():
            found, of_batch = runner.run(spec, lambda fraction: None)
            rows[spec.role] += found
            diagnostics[spec.role].append(of_batch)
    return Ran(rows, diagnostics, runner.setup)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    bench = Bench(tmp_path, monkeypatch)
    yield bench
    bench.forget()


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("main.py", '"far", helper', '"far", not helper'),
        ("helper.py", "x > 0.5", "x <= 0.5"),
        ("model.xml", 'timestep="0.1"', 'timestep="0.05"'),
        ("motor.xml", 'gear="1"', 'gear="2"'),
        ("block.obj", "v 0 0 0.2", "v 0 0 0.3"),
        ("task.py", "spread = 1.0", "spread = 2.0"),
        ("main.py", "1), push)", "1), -push)"),
        ("new.txt", "1.0", "0.5"),
    ],
    ids=["rule", "helper", "XML", "include", "mesh", "task", "load function", "checkpoint"],
)
def test_an_edit_misses(bench, name, old, new):
    bench.misses_after(lambda: bench.edit(name, old, new))


def test_another_normalisation_file_misses(bench):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    env = VecNormalize(make_vec_env("Pendulum-v1"))
    PPO("MlpPolicy", env, seed=0).save("agent.zip")
    env.save("vecnormalize.pkl")
    bench.add("from pytest_policyeval import GymTask\ntask, load = GymTask('Pendulum-v1', max_steps=3), None")
    bench.add("def rule(episode): pass")

    def shift():
        env.obs_rms.mean += 1
        env.save("vecnormalize.pkl")

    bench.misses_after(shift, "agent.zip")


# Each defines limit(), which the rule records. `where` holds a file's name, so that no constant names that file.
READS_A_FILE = {
    "at import": "LIMIT = open(os.environ['where']).read()\ndef limit(): return LIMIT",
    "in the rule": "def limit(): return Path(os.environ['where']).read_text()",
    "once": "import functools\n@functools.cache\ndef limit(): return open(os.environ['where']).read()",
    "once, at import": "import functools\nlimit = functools.cache(lambda: open(os.environ['where']).read())\nlimit()",
    "by eval": "def limit(): return eval('''open(os.environ['where']).read()''')",
    "as a default": "def limit(value=open(os.environ['where']).read()): return value",
    "into a closure": "def make(value): return lambda: value\nlimit = make(open(os.environ['where']).read())",
    "into an array": "A = np.zeros(5000); A[2500] = np.loadtxt(os.environ['where'])\ndef limit(): return A.sum()",
    "into a tensor": "import torch\nA = torch.tensor(np.loadtxt(os.environ['where']))\ndef limit(): return A",
    "deep in an object": """
        class Box:
            def __init__(self, inner): self.inner = inner
            def __getstate__(self): return {}
        BOX = Box([{"a": [[[Box(open(os.environ['where']).read())]]]}])
        def limit(): return BOX.inner[0]["a"][0][0][0].inner
    """,
    "into a class": """
        @__import__("dataclasses").dataclass
        class Config:
            value: str = open(os.environ['where']).read()
        def limit(): return Config().value
    """,
    "into a module that is passed on": """
        helper.value = open(os.environ['where']).read()
        def read(config): return config.value
        def limit(): return read(helper)
    """,
    "in a module imported in a function": "def limit():\n    from pack.late import VALUE\n    return VALUE",
    "in a module imported by name": """
        import importlib
        def limit(): return importlib.import_module("pack." + "LATE".lower()).VALUE
    """,
    "in a module imported by name, and before": """
        import importlib
        importlib.import_module("pack." + "LATE".lower())
        def limit(): return importlib.import_module("pack." + "LATE".lower()).VALUE
    """,
    "in another thread": """
        from concurrent.futures import ThreadPoolExecutor
        def limit():
            with ThreadPoolExecutor() as pool:
                return pool.submit(Path(os.environ['where']).read_text).result()
    """,
}
RECORDS = 'def rule(episode): episode.metric("limit", float(limit()))'


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("how", READS_A_FILE)
def test_a_data_file_misses_however_it_is_read(bench, how):
    bench.patch.setenv("where", "limit")
    bench.write("limit", "1")
    bench.write("pack/__init__.py", "")
    bench.write("pack/late.py", "import os\nVALUE = open(os.environ['where']).read()")
    bench.add(READS_A_FILE[how])
    bench.add(RECORDS)
    bench.misses_after(lambda: bench.write("limit", "2"))


@pytest.mark.parametrize(
    "code",
    [
        "LIMIT = os.environ.get('limit'.upper(), 1)\ndef limit(): return LIMIT",
        "def limit(): return os.getenv('limit'.upper(), 1)",
        "json.limit = os.getenv('LIMIT', 1)\ndef limit(): return json.limit",
    ],
    ids=["at import", "in the rule", "into a library"],
)
def test_an_environment_variable_misses(bench, code):
    bench.patch.setattr(json, "limit", None, raising=False)
    bench.add(f"{code}\n{RECORDS}")
    bench.misses_after(lambda: bench.patch.setenv("LIMIT", "2"))


@pytest.mark.parametrize(
    "code",
    [
        "def limit(): return len(os.listdir('extra'))",
        "def limit(): return (HERE / 'extra/b.txt').exists()",
        "def limit():\n    try: return Path('extra', 'B.TXT'.lower()).read_text()\n    except OSError: return 0",
    ],
    ids=["listed", "looked for", "tried"],
)
def test_a_new_file_misses(bench, code):
    bench.write("extra/a.txt", "1")
    bench.add(f"{code}\n{RECORDS}")
    bench.misses_after(lambda: bench.write("extra/b.txt", "2"))


def test_a_file_read_only_to_build_the_task_misses_under_a_librarys_top_level_code(bench):
    """xdist's workers run inside such code."""
    bench.write("steps", "3")
    bench.add("""
        class Timed(Block):
            action_bounds = property(lambda self: (-1, 1 / int(Path("STEPS".lower()).read_text())))
        task = Timed()
    """)
    code = compile("bench.misses_after(lambda: bench.write('steps', '2'))", "/site-packages/remote.py", "exec")
    exec(code, {"bench": bench})


@pytest.mark.parametrize("edit", [("other.xml", "<include", "<option gravity='0 0 0'/><include"), ("in.xml", "1", "2")])
def test_a_file_that_compiled_code_opens_misses(bench, edit):
    bench.write("assets/other.xml", '<mujoco><include file="in.xml"/></mujoco>')
    bench.write("assets/in.xml", '<mujoco><option timestep="1"/></mujoco>')
    bench.add("import mujoco\nASSETS = HERE / 'assets'")
    bench.add("""
        def limit():
            options = mujoco.MjModel.from_xml_path(str(ASSETS / "other.xml")).opt
            return options.timestep + options.gravity[2]
    """)
    bench.add(RECORDS)
    bench.misses_after(lambda: bench.edit(f"assets/{edit[0]}", *edit[1:]))


def test_a_file_read_once_counts_for_every_later_batch_of_both_sides(bench):
    bench.patch.setenv("where", "limit")
    bench.write("limit", "1")
    bench.add(f"{READS_A_FILE['once']}\n{RECORDS}")
    bench.run(baseline="old.txt", episodes=4)
    bench.write("limit", "2")
    rows = bench.run(baseline="old.txt", episodes=4).rows
    assert [row.metrics["limit"] for side in rows.values() for row in side] == [2] * 8


def test_a_relative_import_that_has_not_run_yet_misses(bench):
    bench.write("pack/__init__.py", "")
    bench.write("pack/inner/__init__.py", "def limit():\n    from .. import deep\n    return deep.one()")
    bench.write("pack/deep.py", "def one(): return 1")
    bench.add(f"from pack.inner import limit\n{RECORDS}")
    bench.misses_after(lambda: bench.edit("pack/deep.py", "1", "2"))


def test_a_module_imported_for_its_effect_on_a_library_misses(bench):
    bench.patch.setattr(json, "limit", None, raising=False)
    bench.write("patches.py", "import json\njson.limit = 1")
    bench.add(f"import patches\ndef limit(): return json.limit\n{RECORDS}")
    bench.misses_after(lambda: bench.edit("patches.py", "1", "2"))


def test_a_load_function_that_goes_by_the_name_or_a_sidecar_misses(bench):
    bench.edit("main.py", "float(file.path.read_text())", "float(file.path.with_suffix('.gain').read_text())")
    bench.edit("main.py", "    return lambda", "    push *= len(file.path.stem)\n    return lambda")
    for stem, gain in {"new": "1", "old": "2", "long": "1"}.items():
        bench.write(f"{stem}.txt", "the same")
        bench.write(f"{stem}.gain", gain)
    assert [bench.run(f"{stem}.txt").cached() for stem in ("new", "old", "long")] == [[False]] * 3


def test_a_sidecar_that_the_policy_opens_later_is_its_own(bench):
    bench.add("""
        def load(file):
            return lambda observation: observation * float(file.path.with_suffix(".gain").read_text())
    """)
    for stem, gain in {"new": "1", "old": "2"}.items():
        bench.write(f"{stem}.txt", "the same")
        bench.write(f"{stem}.gain", gain)
    bench.misses_after(lambda: bench.write("new.gain", "3"))
    assert bench.run("old.txt").rows == bench.fresh("old.txt")


def test_the_class_of_a_pickled_module_misses(bench):
    bench.write("net.py", "import torch\nclass Net(torch.nn.Module):\n    def forward(self, x): return x * 1")
    torch.save(importlib.import_module("net").Net(), "net.pt")
    bench.add("load = None")
    bench.misses_after(lambda: bench.edit("net.py", "* 1", "* 2"), "net.pt", trust=True)


def test_a_policy_in_a_module_misses_alone(bench):
    bench.write("mine.py", "def policy(observation): return observation * 1")
    bench.misses_after(lambda: bench.edit("mine.py", "* 1", "* 2"), "mine:policy", baseline="old.txt")
    bench.edit("mine.py", "* 2", "* 3")
    ran = bench.run("mine:policy", baseline="old.txt")
    assert (ran.cached("policy"), ran.cached("baseline")) == ([False], [True])


def test_a_modules_function_is_keyed_when_given_as_itself(bench):
    bench.write("mine.py", "def policy(observation): return observation * 1")

    def cached():
        bench.forget()
        return bench.run(importlib.import_module("mine").policy).cached()

    assert (cached(), cached()) == ([False], [True])
    bench.edit("mine.py", "* 1", "* 2")
    assert cached() == [False]


ENVIRONMENT = """
    import gymnasium, numpy as np, toys

    class Env(toys.Counter):
        def __init__(self, pay):
            self._pay = {"each": pay}

        def outcome(self, action):
            return self._pay["each"] * 1, False, self.t == 2, {}

    def doubled(env):
        return gymnasium.wrappers.TransformReward(env, lambda reward: reward * 2)

    def make(pay):
        return doubled(Env(pay))
"""


@pytest.mark.parametrize(
    "edit",
    [("pay", "1", "2"), ("envs.py", "] * 1", "] * 3"), ("envs.py", "* 2", "* 3")],
    ids=["kwargs", "env", "wrapper"],
)
def test_a_registered_environment_misses(bench, edit):
    bench.write("envs.py", ENVIRONMENT)
    bench.write("pay", "1")
    bench.add("""
        import gymnasium
        gymnasium.register("Bench-v0", "envs:make", kwargs={"pay": int(Path("pay").read_text())})
        task = "Bench-v0"
        def rule(episode): pass
    """)
    bench.misses_after(lambda: bench.edit(*edit), "noop")


def test_a_registration_that_a_factory_uses_misses(bench):
    bench.write("pay", "1")
    bench.write("envs.py", ENVIRONMENT)
    bench.add("""
        import gymnasium
        from pytest_policyeval import GymTask
        gymnasium.register("Bench-v0", "envs:Env", kwargs={"pay": int(Path("pay").read_text())})
        task = GymTask(lambda: gymnasium.make("Bench-v0"))
        def rule(episode): pass
    """)
    bench.misses_after(lambda: bench.write("pay", "2"), "noop")


def test_a_tensor_tasks_factory_misses(bench):
    bench.write(
        "vector.py",
        """
        import gymnasium
        def make(count, seed, device):
            return gymnasium.make_vec("Pendulum-v1", count, g=10)
        """,
    )
    bench.add("""
        from pytest_policyeval import TensorTask
        from vector import make
        task = TensorTask(make, max_steps=3)
        def rule(episode): pass
    """)
    bench.misses_after(lambda: bench.edit("vector.py", "g=10", "g=5"), "noop")


def test_each_setting_has_entries_of_its_own(bench):
    bench.add("""
        def load(file):
            shape = (2, 2, 1) if file._source.checkpoint.chunk else (2, 1)
            file.weights
            return lambda observation, deterministic=True: np.ones(shape)
    """)
    settings = [
        {},
        *({"seed": 1}, {"split": "near"}, {"actions": "sampled"}, {"task": "other"}, {"trust": True}),
        *({"policy": f"new.txt,{option}"} for option in ("weights=ema", "chunk=1", "chunk=2")),
        *({"policy": "noop"}, {"policy": "noop", "batch": 3}, {"policy": "random"}),
        *({"adversary": name} for name in ("new.txt", "old.txt")),
        *({"fixtures": {"limit": value}} for value in (1, 1.0, True, "1", [1], math.nextafter(1, 2))),
    ]
    assert [bench.run(**each).cached() for each in settings] == [[False]] * len(settings)
    assert len(list(bench.folder.glob("*.entry"))) == len(settings)


def test_an_attribute_set_on_the_task_misses(bench):
    bench.run()
    job = bench.job()
    job.task.spread = 3.0
    assert finish(job).cached() == [False]


def test_another_version_or_build_of_a_library_misses(bench, tmp_path):
    site = tmp_path / "site-packages"
    (site / "mujoco_menagerie-1.0.dist-info").mkdir(parents=True)
    (site / "mujoco_menagerie-1.0.dist-info/RECORD").write_text("a.py,sha256=one,1\n")
    bench.patch.syspath_prepend(site)
    assert [bench.run().cached() for _ in range(2)] == [[False], [True]]
    (site / "mujoco_menagerie-1.0.dist-info").rename(site / "mujoco_menagerie-1.1.dist-info")
    assert bench.run().cached() == [False]
    (site / "mujoco_menagerie-1.1.dist-info/RECORD").write_text("a.py,sha256=other,1\n")
    assert bench.run().cached() == [False]


def test_numerical_settings_miss(bench):
    bench.run()
    with torch.autocast("cpu"):
        assert bench.run().cached() == [False]
    bench.patch.setenv("MKL_CBWR", "COMPATIBLE")
    assert bench.run().cached() == [False]


def test_yesterdays_policy_is_todays_baseline(bench):
    yesterday = bench.run("new.txt", baseline="old.txt")
    bench.write("runs/main.txt", "1.0")
    bench.write("new.txt", "0.5")
    today = bench.run("new.txt", baseline="runs/main.txt", name="renamed")
    assert (today.cached("policy"), today.cached("baseline")) == ([False], [True])
    assert today.rows["baseline"] == yesterday.rows["policy"]
    assert today.diagnostics["baseline"][0][:2] == yesterday.diagnostics["policy"][0][:2]


def test_more_episodes_reuse_whole_batches(bench):
    bench.run(episodes=5)
    ran = bench.run(episodes=8)
    assert ran.cached() == [True, True, False, False]
    assert ran.rows == bench.fresh(episodes=8)
    assert cost_of(ran.diagnostics["policy"], {}).cached_episodes == 4


def test_comments_and_other_modules_change_nothing(bench):
    bench.write("other.py", "A = 1")
    bench.run()
    bench.write("helper.py", "# How far.\n\n\ndef far(x):\n    return (x > 0.5)\n")
    bench.write("other.py", "A = 2")
    assert bench.run().cached() == [True]


@pytest.mark.parametrize("reads", [False, True])
def test_another_checkout_hits_unless_it_would_open_files_of_its_own(bench, tmp_path, reads):
    bench.add(f"def limit(): return (HERE / 'LIMIT'.lower()).read_text() if {reads} else 1\n{RECORDS}")
    bench.write("limit", "1")
    # A compiled model names its meshes by their absolute paths.
    bench.write("model.xml", SLIDER)
    bench.run()
    shutil.copytree(bench.root, tmp_path / "second")
    bench.enter(tmp_path / "second")
    bench.write("limit", "2")
    ran = bench.run()
    assert (ran.cached(), ran.rows["policy"][0].metrics["limit"]) == ([not reads], 2 if reads else 1)


def test_old_usage_and_timings_are_not_spent_again(bench):
    bench.write(
        "paid.py",
        """
        class Paid:
            calls = 0
            def __call__(self, observation):
                self.calls += 1
                return observation
            def usage(self):
                return {"prompt_tokens": 10 * self.calls, "dollars": self.calls}
        """,
    )
    first, again, more = (cost_of(bench.run("paid:Paid", episodes=n).diagnostics["policy"], {}) for n in (4, 4, 6))
    assert (first.prompt_tokens, first.dollars, first.cached_episodes) == (60, 6, 0)
    assert dataclasses.astuple(again) == (0, None, None, None, None, None, None, 4)
    assert (more.prompt_tokens, more.dollars, more.cached_episodes) == (30, 3, 4)


def test_source_edited_after_it_was_imported_is_not_cached(bench):
    job = bench.job()
    time.sleep(0.02)
    bench.edit("helper.py", "x > 0.5", "x <= 0.5")
    assert "helper.py was changed after Python started" in finish(job).why()
    assert not bench.folder.exists()


def test_data_edited_during_a_batch_is_not_cached(bench):
    bench.write("limit", "1")
    bench.add("""
        def rule(episode):
            text = Path("LIMIT".lower()).read_text()
            Path("LIMIT".lower()).write_text(text + "0")
    """)
    assert bench.run().why() == "new.txt is not cached, because limit changed during the run."
    assert not bench.folder.exists()


def test_scratch_files_and_logs_are_no_inputs(bench):
    bench.add("""
        import tempfile
        def rule(episode):
            with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile() as file:
                Path(folder, "a").write_text("1")
                assert Path(folder, "a").read_text() + Path(file.name).read_text() == "1"
            with open("log", "a") as log:
                log.write("judged")
    """)
    assert [bench.run().cached() for _ in range(2)] == [[False], [True]]


def test_a_live_object_is_not_cached_and_the_other_side_is(bench):
    for _ in range(2):
        ran = bench.run(np.negative, baseline="old.txt")
    assert (ran.cached("policy"), ran.cached("baseline")) == ([False], [True])
    (notice,) = ran.setup.policies["policy"].notices
    assert notice.text.startswith("negative is not cached, because it is a live object.")
    assert not ran.setup.policies["baseline"].notices
    assert "because of its adversary: it is a live object" in bench.run(adversary=np.negative).why()


def test_a_value_that_cannot_be_hashed_is_named(bench):
    bench.add(f"NUMBERS = {{'next': (n for n in range(9))}}\ndef limit(): return next(NUMBERS['next'])\n{RECORDS}")
    ran = bench.run()
    assert "the rule rule reads NUMBERS, with a generator, which cannot be hashed" in ran.why()
    assert [row.metrics["limit"] for row in ran.rows["policy"]] == [0, 1]
    assert not bench.folder.exists()


def test_answers_from_outside_the_process_are_not_cached(bench):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        bench.write(
            "remote.py",
            f"""
            import socket
            def policy(observation):
                socket.create_connection({listener.getsockname()}).close()
                return observation
            """,
        )
        for _ in range(2):
            ran = bench.run("remote:policy", baseline="noop")
    assert (ran.cached("policy"), ran.cached("baseline")) == ([False], [True])
    assert "a policy connects to a server" in ran.why()
    bench.add("def rule(episode): os.system('true')")
    assert "the task or a rule starts another process" in bench.run().why()


def test_a_server_is_not_cached_as_a_side_or_inside_a_task(bench):
    bench.add("from pytest_policyeval import *\nimport toys\ntask = GymTask(toys.Counter)\ndef rule(episode): pass")
    with server(lambda request, connection: packed(np.zeros(1))) as address:
        for _ in range(2):
            ran = bench.run(address, baseline="old.txt")
        assert (ran.cached("policy"), ran.cached("baseline")) == ([False], [True])
        assert "because it is a server" in ran.setup.policies["policy"].notices[-1].text
        bench.add(f"""
            def ask(env, seed):
                evaluate("{address}", GymTask(toys.Counter), episodes=1)
            task = GymTask(toys.Counter, reset=ask)
        """)
        with pytest.warns(UserWarning, match="is a server"):
            assert "the task or a rule connects to a server" in bench.run("old.txt").why()


def signed(body):
    return b"policyeval-cache 1 %s\n%s" % (hashlib.sha256(body).hexdigest().encode(), body)


class Explosive:
    def __reduce__(self):
        return os.mkdir, ("exploded",)


def test_a_damaged_or_foreign_entry_is_a_miss_and_is_replaced(bench):
    expected = bench.run().rows
    (path,) = bench.folder.glob("*.entry")
    good = path.read_bytes()
    bench.run("old.txt")
    (other,) = set(bench.folder.glob("*.entry")) - {path}
    stored = json.loads(good.partition(b"\n")[2])
    changes = ({"rows": []}, {"rows": [{}]}, {"rows": 1}, {"files": [1]}, {"files": ["\0"]}, {"starts": [[1, 2, "x"]]})
    bad = [
        *(b"", good[:50], good[:-1], good + b"\n", bytes(len(good)), other.read_bytes()),
        good.replace(b'"steps":3', b'"steps":4'),
        good.replace(b"cache 1", b"cache 2"),
        *(pickle.dumps(Explosive()), signed(pickle.dumps(Explosive())), signed(b"[]"), signed(b"[" * 100_000)),
        *(signed(json.dumps(stored | change).encode()) for change in changes),
    ]
    job = bench.job()
    with closing(Runner(job)) as runner:
        for content in bad:
            path.write_bytes(content)
            rows, of_batch = runner.run(job.plan.batches()[0], lambda fraction: None)
            assert (rows, of_batch.cached, path.read_bytes()) == (expected["policy"], False, good)
    assert not Path("exploded").exists()


def test_odd_values_come_back_as_they_were(bench):
    ran = bench.run()
    metrics = {"nan": math.nan, "low": -math.inf, "zero": -0.0, "tiny": 5e-324, '\udcff é "\n': 0.1 + 0.2}
    row = dataclasses.replace(ran.rows["policy"][0], metrics=metrics, notes=(("a", "b"),), directions=(("m", None),))
    write_entry(bench.folder, "key", CacheEntry([row], ran.diagnostics["policy"][0], [], [], ""))
    assert repr(read_entry(bench.folder, "key").rows) == repr([row])


def test_readers_never_see_half_an_entry_while_others_write(bench):
    ran = bench.run()
    entry = CacheEntry(ran.rows["policy"] * 100, ran.diagnostics["policy"][0], [], [], "")

    def use(_):
        write_entry(bench.folder / "shared", "key", entry)
        return read_entry(bench.folder / "shared", "key").rows

    with ThreadPoolExecutor(4) as pool:
        assert all(rows == entry.rows for rows in pool.map(use, range(40)))
    assert sorted(os.listdir(bench.folder / "shared")) == [".gitignore", "key.entry"]


def test_a_folder_that_cannot_be_written_costs_no_result(bench):
    def full(path, content):
        path.write_text("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    bench.folder.write_text("a file is in the way")
    ran = bench.run()
    assert ran.rows == bench.fresh()
    assert f"{bench.folder} cannot be written to (Not a directory)" in ran.why()
    bench.folder.unlink()
    bench.patch.setattr(Path, "write_bytes", full)
    assert "No space left on device" in bench.run().why()
    assert os.listdir(bench.folder) == [".gitignore"]


def test_a_job_can_be_shipped(bench):
    job = bench.job()
    finish(job)
    assert finish(cloudpickle.loads(cloudpickle.dumps(job))).cached() == [True]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_module_that_a_load_function_finds_by_a_computed_name_misses(bench):
    def save(weight):
        layer = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
        layer.weight.fill_(weight)
        torch.jit.script(layer).save("new.head")

    save(1.0)
    bench.add("""
        import torch
        def load(file):
            return torch.nn.Sequential(torch.jit.load(file.path.with_suffix(".head")))
    """)
    bench.misses_after(lambda: save(2.0))


def test_a_linked_folder_inside_a_checkpoint_counts(bench):
    bench.write("shared/gain.txt", "1")
    bench.write("run/name.txt", "the same")
    Path("run/linked").symlink_to("../shared")
    Path("shared/loop").symlink_to("../run")
    before = bench.job("run").plan.checkpoints["policy"].sha256
    bench.write("shared/gain.txt", "2")
    assert bench.job("run").plan.checkpoints["policy"].sha256 != before

"""A write to the model that changes nothing gets a notice. MuJoCo's own trajectories say which writes those are."""

import re
import warnings

import mujoco
import numpy as np
import pytest
from mujoco.batch import MODEL_FIELDS, Batch

from pytest_policyeval import MujocoTask, evaluate
from pytest_policyeval.tasks.mujoco.model_writes.unused import DERIVED

# Gravity makes a slope of 20 degrees, on which the box holds at a friction of 1 and slides below 0.36.
SLOPE = """
<mujoco>
  <option gravity="3.35 0 -9.2" {option}><flag {flag}/></option>
  <asset><mesh name="rock" vertex="0 0 0  .2 0 0  0 .2 0  0 0 .2"/></asset>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 1" {floor}/>
    <body name="post" pos="0 -9 1"><geom size=".1" contype="0" conaffinity="0"/></body>
    <body name="box" pos="0 0 .1">
      <freejoint/><site name="centre"/>
      <geom name="box" type="box" size=".2 .2 .1" {box}/>
      <geom name="paint" size=".05" contype="0" conaffinity="0"/>
    </body>
    <body name="arm" pos="0 5 2">
      <joint name="hinge" axis="0 1 0" {hinge}/><geom size=".1" pos=".3 0 0" contype="0" conaffinity="0"/>
    </body>
    {more}
  </worldbody>
  <contact>{contact}</contact>
  <tendon><fixed><joint joint="hinge" coef="1"/></fixed></tendon>
  <actuator><motor name="motor" joint="hinge"/></actuator>
  <sensor><jointpos name="angle" joint="hinge"/></sensor>
</mujoco>
"""
PAIR = {"contact": '<pair name="pair" geom1="floor" geom2="box"/>'}
ROCK = {"more": '<body pos="0 3 .1"><freejoint/><geom name="rock" type="mesh" mesh="rock"/></body>'}
FEET = {
    "more": """<body pos="0 3 .1"><freejoint/><geom name="left" type="box" size=".1 .1 .1"/>
    <body pos=".3 0 .5"><joint range="0 .01"/><geom size=".01" contype="0" conaffinity="0"/>
    <body pos="0 0 -.5"><joint range="0 .01"/><geom name="right" type="box" size=".1 .1 .1"/></body></body></body>"""
}


def xml(**parts):
    return SLOPE.format(**dict.fromkeys(("option", "flag", "floor", "box", "hinge", "more", "contact"), "") | parts)


def run(code, parts, method="reset"):
    """Return the notices, and the last positions and readings."""
    if "fricmix" in parts.get("option", "") and not hasattr(mujoco.MjOption, "fricmix"):
        pytest.skip("needs a MuJoCo with fricmix")

    class Task(MujocoTask):
        model, substeps, time_limit = mujoco.MjSpec.from_string(xml(**parts)), 50, 0.5

        def observe(self, sim):
            return sim.qpos

        def signals(self, sim):
            return {"state": np.hstack([sim.qpos, sim.sensordata])}

    setattr(Task, method, lambda self, sim, *action: exec(code, {"sim": sim}))
    last = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        evaluate("noop", Task(), rules=lambda episode: last.append(episode.final["state"]), episodes=1, batch=2)
    return [str(each.message) for each in caught], last[0]


ICE = 'sim.geom("floor").friction[:, 0] = 0.01'
IGNORED = [
    (ICE, {}, "geom_friction of the geom 'floor'.*the geom 'box' takes the larger friction.*Write both geoms"),
    ('sim.geom("floor").friction[:, 0] = 2', {"option": 'fricmix="min"'}, "takes the smaller friction"),
    ('sim.geom("floor").friction[:, 0] = 2', {"box": 'priority="1"'}, "has the higher priority"),
    ('sim.geom("floor").solref[:, 0] = 0.2', {"box": 'priority="1"'}, "geom_solref.*has the higher priority"),
    ("sim.geom_friction[:, :, 0] = 0.01", PAIR, "is an explicit pair. Write sim.pair_friction"),
    ('sim.geom("box").margin = 0.1', PAIR, "Write sim.pair_margin"),
    ('sim.geom("box").friction[:, 2] = 5', {}, 'has condim 3.*condim="6"'),
    ('sim.geom("box").condim = 1', {}, "geom_condim.*takes the larger value"),
    ('sim.geom("paint").friction[:, 0] = 0.01', {}, "'paint'.*collides with nothing"),
    ('sim.geom("left").friction[:, 0] = sim.geom("right").friction[:, 0] = 0.01', FEET, "'left'.*'floor'"),
    ("sim.geom_friction[:, :, 0] = 0.01", {"flag": 'override="enable"'}, "sim.opt.o_friction"),
    ("sim.opt.o_friction[:] = 0.01", {}, "override flag is disabled"),
    ('sim.joint("hinge").range = [-0.01, 0.01]', {}, "'hinge'.*jnt_limited is off"),
    ("sim.tendon_range[:] = [-0.01, 0.01]", {}, "tendon 0.*tendon_limited is off"),
    ('sim.actuator("motor").forcerange = [1, 2]', {}, "actuator_forcelimited is off"),
    ('sim.actuator("motor").biasprm[:, 1] = -50', {}, "actuator_biastype is off"),
    ("sim.opt.wind[:, 0] = 50", {}, "neither density nor viscosity.*sim.opt.density"),
    ("sim.opt.gravity[:, 2] = -3", {"flag": 'gravity="disable"'}, "gravity flag is disabled"),
    ("sim.dof_damping[:] = 9", {"flag": 'damper="disable"'}, "damper flag is disabled"),
    ('sim.geom("rock").size *= 2', ROCK, "'rock'.*takes its shape from its asset"),
    ('sim.body("post").mass = 9', {}, "'post'.*is fixed"),
    ("sim.sensor_noise[:] = 1", {}, "'angle'.*adds no noise"),
    ("sim.body_invweight0[:] *= 9", {}, "body_invweight0.*computes it again"),
]
EFFECTIVE = [
    (ICE + '; sim.geom("box").friction[:, 0] = 0.02', {}),
    (ICE, {"floor": 'priority="1"'}),
    (ICE, {"option": 'fricmix="min"'}),
    (ICE, {"option": 'fricmix="geometric"'}),
    (ICE + '; sim.geom("floor").priority = 1', {}),
    (ICE + '; sim.pair("pair").friction[:, :2] = 0.01', PAIR),
    ("sim.geom_friction[:] *= 0.1", {}),
    ('sim.geom("floor").friction[:, 0] = 2', {}),
    ('sim.geom("floor").solref[:, 0] = 0.2', {}),
    ('sim.geom("box").margin = 0.1', {"floor": 'priority="1"'}),
    ('sim.joint("hinge").range = [-0.01, 0.01]', {"hinge": 'range="-90 90"'}),
    ('sim.joint("hinge").range = [-0.01, 0.01]; sim.jnt_limited[:, 1] = True', {}),
    ("sim.opt.wind[:, 0] = 50; sim.opt.density[:] = 1.2", {}),
    ('sim.body_subtreemass; sim.body_mass[:] *= 2; sim.geom("box").size *= 2; sim.body_subtreemass', {}),
]


@pytest.mark.parametrize(("code", "parts", "said"), IGNORED)
def test_a_write_that_changes_nothing(code, parts, said):
    (notice,), last = run(code, parts)
    assert last == pytest.approx(run("", parts)[1], abs=1e-12)
    assert re.search(said, notice), notice


@pytest.mark.parametrize(("code", "parts"), EFFECTIVE)
def test_a_write_that_works_gets_no_notice(code, parts):
    notices, last = run(code, parts)
    assert last != pytest.approx(run("", parts)[1], abs=1e-6)
    assert notices == []


def test_a_write_in_the_middle_of_an_episode():
    (notice,), _ = run(f"if sim.step == 2: {ICE}", {}, "act")
    assert "takes the larger friction" in notice


def test_every_field_that_mujoco_overwrites_is_known_as_derived():
    model, overwritten = mujoco.MjModel.from_xml_string(xml()), set()
    # Of the last three, MuJoCo refuses the first two for a simple body, and derives only a part of the third.
    for name in MODEL_FIELDS - {"bvh_aabb", "body_ipos", "body_iquat", "geom_fluid"}:
        if not name.startswith("opt.") and getattr(model, name).dtype.kind == "f":
            batch = Batch(model, 1, 1)
            values = batch.expand(name)
            values += 0.01
            written = values.copy()
            batch.set_const()
            if not np.array_equal(values, written):
                overwritten.add(name)
    assert {"body_subtreemass"} < overwritten <= set(DERIVED)


def test_the_report_opens_with_it_once_also_from_the_cache(project):
    project.write(
        "test_ice.py",
        f"import mujoco, pytest\nfrom pytest_policyeval import MujocoTask\nXML = {xml()!r}",
        """
        class Ice(MujocoTask):
            model, substeps, time_limit = mujoco.MjSpec.from_string(XML), 10, 0.2

            def reset(self, sim):
                sim.qpos[:, 1] = sim.rng.uniform(-1, 1)
                sim.geom("floor").friction[:, 0] = sim.rng.uniform(0.01, 0.05)

            def observe(self, sim):
                return sim.qpos

        pytestmark = pytest.mark.policyeval(task=Ice())

        @pytest.mark.success_rule
        def test_grips(episode):
            assert abs(episode.mj_data.qpos[0]) < 0.05
        """,
    )
    for _ in range(2):
        assert project.run("--policy=noop", "--policy-cache=cache").says("takes the larger friction of the two")
        assert [notice["kind"] for notice in project.evaluation()["notices"]] == ["ignored model write"]

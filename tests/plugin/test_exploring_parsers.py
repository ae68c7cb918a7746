"""Whatever is typed after a flag for conditions, tags or choosing, or into a cases file, is read or refused."""

import json
import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from plans import PLAN
from search_toys import CONDITIONS

from pytest_policyeval import PolicyEvalError, vary
from pytest_policyeval.history.pinning import pin
from pytest_policyeval.plugin.options import OPTIONS
from pytest_policyeval.policies.references.candidates import find_candidates
from pytest_policyeval.policies.references.checkpoint import parse_checkpoint
from pytest_policyeval.schema.cases.case import PinnedCase, Place, episodes_of
from pytest_policyeval.schema.cases.file import cases_in, read_cases, read_document
from pytest_policyeval.schema.conditions.declared import fixed_values, typed_values
from pytest_policyeval.schema.conditions.sweep import AskedSweep
from pytest_policyeval.schema.origin import typed_tags

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
DECLARED = CONDITIONS | {"gain": vary.Real(0.1, 10, nominal=1, log=True), "delay": vary.ActionDelay(0, 2)}


def made_of(*pieces, most=6):
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)


NUMERALS = st.sampled_from(["0", "2", "7", "-3", "0.5", "1e308", "-1e308", "5e-324"]) | made_of(
    *"0129.e-+_, %٣²", "nan", "inf", "0x1", "9" * 400
)
NAMES = st.sampled_from(list(DECLARED))


@seeded
@given(NAMES, NUMERALS | st.sampled_from(["ice", " sand ", "Ice"]))
def test_a_fixed_value_is_what_python_reads_or_is_refused(name, text):
    with suppress(PolicyEvalError):
        value = fixed_values(typed_values([f"{name}={text}"], "--policy-set"), DECLARED, "--policy-set")[name]
        if name == "ground":
            assert value == text.strip()
        else:
            assert (value, math.isfinite(value)) == (float(text), True)


@seeded
@given(NAMES, NUMERALS, NUMERALS, NUMERALS)
@example("gain", "5e-324", "1e308", "7")
@example("push", "-1e308", "1e308", "7")
@example("stairs", "-1e308", "1e308", "7")
def test_a_sweep_runs_from_low_to_high_or_is_refused(name, low, high, count):
    with suppress(PolicyEvalError):
        values = AskedSweep.parse(f"{name}={low}:{high}:{count}", "--policy-sweep").plan(DECLARED, 8, "flag").values
        assert list(values) == sorted(set(values))
        assert len(values) <= float(count)
        assert (values[0], values[-1]) == pytest.approx((float(low), float(high)), rel=1e-12, abs=1e-11)


@seeded
@given(st.lists(made_of(*"=,: \n\0é\udcff", "step", "push", "5"), max_size=3))
def test_any_text_gives_names_and_values_that_were_typed_or_is_refused(texts):
    for read in (typed_tags, typed_values):
        with suppress(PolicyEvalError):
            pairs = {tuple(part.strip() for part in text.split("=", 1)) for text in texts}
            assert set(read(texts, "flag").items()) == pairs
    for text in texts:
        with suppress(PolicyEvalError):
            assert AskedSweep.parse(text, "flag").name in text


@seeded
@given(
    st.sampled_from(["budget", "search", "video", "spot_check", "warp_deterministic"]),
    NUMERALS | st.sampled_from(["all", "on", "off", "auto", "On", "true"]),
)
def test_a_value_of_a_newer_flag_is_what_was_typed_or_is_refused(key, text):
    with suppress(PolicyEvalError):
        value = OPTIONS[key].parse(text, key)
        if isinstance(value, bool):
            assert text == ["off", "on"][value]
        else:
            assert value == type(value)(text)


@seeded
@given(made_of("ws://a:1", "wss://b", "+", ",concurrency=", ",protocol=", ",observe=", ",act=", "vla-eval", *"0:3f "))
def test_a_servers_reference_keeps_its_options_or_is_refused(text):
    with suppress(PolicyEvalError):
        checkpoint = parse_checkpoint(f"ws://a:1{text}", Path("nowhere"))
        for key in ("concurrency", "protocol", "observe", "act"):
            if f",{key}=" in text:
                assert str(getattr(checkpoint, key)).strip() in text


@seeded
@given(made_of(*"*?[]!/ ,\0\udcff", "run", "model_", ".pt", "**", ":best", ",weights=ema", "x" * 300), st.booleans())
def test_any_pattern_gives_files_in_order_or_is_refused(tmp_path_factory, pattern, need_order):
    base = tmp_path_factory.getbasetemp() / "patterns"
    if not base.exists():
        (base / "run").mkdir(parents=True)
        for name in ("model_9.pt", "model_10.pt", "model_1k.pt", "notes.txt"):
            (base / "run" / name).write_text(name)
    with suppress(PolicyEvalError):
        found = find_candidates(f"run{pattern}", base, lambda key, own: own, need_order=need_order)
        assert all((base / each.reference).is_file() for each in found.checkpoints)
        assert found.steps == [step for step in (9, 10, 1000) if step in found.steps]


CASE = {
    "name": "slip",
    "evaluation": "Ledge",
    "conditions": {"push": 95, "ground": "ice", "stairs": 3},
    "seeds": [3, 4],
    "must_succeed": 0.5,
    "known": False,
    "batch": {"number": 0, "width": 8, "row": 3, "rows": 8},
    "drawn": ["wind"],
    "start": {"x": 0.5},
    "actions": "sampled",
    "engine": "cpu",
    "adversary": "noop",
}
PLACES = [[key] for key in CASE] + [[key, inner] for key in ("conditions", "batch", "start") for inner in CASE[key]]
JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.sampled_from([0, 1, 7, -1, 2**32 - 1, 10**400, "", "3", "\ud800"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["push", "row", ""]), inner),
    max_leaves=3,
)


@settings(seeded, max_examples=600)
@given(st.sampled_from(PLACES), JSON)
def test_a_case_with_any_value_in_any_field_can_run_and_can_fail_or_is_refused(tmp_path_factory, place, value):
    entry = holder = json.loads(json.dumps(CASE))
    for key in place[:-1]:
        holder = holder[key]
    holder[place[-1]] = value
    path = tmp_path_factory.getbasetemp() / "edited.json"
    path.write_text(json.dumps({"cases_version": 1, "cases": [entry]}))
    with suppress(PolicyEvalError):
        (case,) = read_cases(path, {"Ledge": CONDITIONS})
        assert 1 <= case.needed <= len(case.seeds)
        episodes = episodes_of(case, replace(PLAN, conditions=CONDITIONS))
        assert [batch.seeds[row] for batch, row in episodes] == entry["seeds"]


@seeded
@given(st.data())
def test_a_cases_file_that_is_cut_short_or_garbled_is_read_or_refused(tmp_path_factory, data):
    whole = json.dumps({"cases_version": 1, "cases": [CASE]}).encode()
    start = data.draw(st.integers(0, len(whole) - 1))
    path = tmp_path_factory.getbasetemp() / "garbled.json"
    path.write_bytes(whole[:start])
    with pytest.raises(PolicyEvalError):
        read_cases(path, {"Ledge": CONDITIONS})
    path.write_bytes(whole[:start] + data.draw(st.binary(max_size=3)) + whole[start + 1 :])
    with suppress(PolicyEvalError):
        assert len(read_cases(path, {"Ledge": CONDITIONS})) == 1


TEXT = st.text(st.characters() | st.sampled_from('\udcff\\"\n'), max_size=5)


@settings(seeded, max_examples=50)
@given(
    st.builds(
        PinnedCase,
        name=st.just("slip"),
        evaluation=TEXT,
        conditions=st.dictionaries(TEXT, st.floats(-1e300, 1e300) | TEXT, max_size=2),
        seeds=st.just((3, 4)),
        place=st.just(Place(0, 8, 3, 8)),
        note=TEXT,
        drawn=st.lists(TEXT, max_size=2).map(tuple),
        adversary=st.none() | TEXT,
        actions=st.sampled_from([None, "sampled"]),
        engine=st.sampled_from([None, "warp"]),
    )
)
def test_a_case_that_is_pinned_to_a_file_is_read_back_as_it_was(tmp_path_factory, case):
    path = tmp_path_factory.getbasetemp() / "pinned.json"
    path.unlink(missing_ok=True)
    pin(case, path)
    assert cases_in(read_document(path)["cases"], path) == [case]

"""Whatever is typed gives the value that was meant, or our own error."""

import json
import math
import subprocess
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pytest_policyeval import Checkpoint, EvalTool, PolicyEvalError
from pytest_policyeval.base.formatting import command_line
from pytest_policyeval.plugin.collection.adversaries import read_adversaries
from pytest_policyeval.plugin.options import OPTIONS, Settings, parse_rate
from pytest_policyeval.policies.references.checkpoint import parse_checkpoint
from pytest_policyeval.policies.references.resolve import locate
from pytest_policyeval.reports.leaderboard.eval_tool import parse_result
from pytest_policyeval.schema.prices import read_prices

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


def made_of(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=7).map("".join)


NUMERALS = made_of(*"0019.%e-+_, \n٣²", "nan", "inf", "100", "0" * 30, "9" * 400)


def meant(text):
    """By exact arithmetic. None for anything but plain decimal digits."""
    plain = set(text) <= set("0123456789.") and text.count(".") <= 1 and text.strip(".")
    return Fraction(text) if plain else None


@seeded
@given(NUMERALS)
@example("8.7%")
@example("100.00000000000000000000000000000001%")
def test_a_rate_is_the_nearest_float_to_what_was_typed_or_is_refused(text):
    bare = text.strip()
    digits = bare[:-1].removesuffix(" ") if bare.endswith("%") else bare
    rate = meant(digits) if digits == bare or meant(digits) is None else meant(digits) / 100
    if rate is None or rate > 1:
        with pytest.raises(PolicyEvalError, match="a rate from 0 to 1"):
            parse_rate(text, "--require-success")
    else:
        assert parse_rate(text, "--require-success") == float(rate)


@seeded
@given(st.integers(0, 10_000))
def test_a_percentage_and_its_decimal_are_one_number(count):
    typed = f"{count // 100}.{count % 100:02}%", f"{count // 10_000}.{count % 10_000:04}"
    assert [parse_rate(text, "rate") for text in typed] == [count / 10_000] * 2


@seeded
@given(st.sampled_from(["episodes", "seed", "batch", "record", "timeout", "tolerance"]), NUMERALS)
def test_a_number_in_a_flag_is_finite_and_what_python_reads_or_is_refused(key, text):
    try:
        value = OPTIONS[key].parse(text, key)
    except PolicyEvalError:
        return
    assert 0 <= value < math.inf
    assert value == pytest.approx(float(text.replace("%", "")) / (100 if "%" in text else 1))


OPTIONS_OF_A_CHECKPOINT = st.fixed_dictionaries(
    {},
    optional={
        "weights": st.sampled_from(["raw", "ema"]),
        "chunk": st.integers(1, 1_000_000),
        "normalize": st.sampled_from(["none", "my stats.pkl", "a=b/é.pkl"]),
        "load": st.just("nets.big:load"),
    },
)


@seeded
@given(
    made_of("run", "/", ".pt", " é", ":best", "lr=0.1", "'", "ws://h:1").filter(bool),
    OPTIONS_OF_A_CHECKPOINT,
    st.randoms(),
)
def test_options_in_any_order_reach_the_checkpoint(reference, options, rng):
    typed = [f",{key}={value}" for key, value in options.items()]
    rng.shuffle(typed)
    assert parse_checkpoint(reference + "".join(typed), Path("nowhere")) == Checkpoint(reference, **options)


# Nothing outside its own folder: a folder is hashed whole.
@settings(seeded, max_examples=600)
@given(
    made_of(
        *(*",=:/.~ \0é²\udcff\ud800", "run", "a.pt", "{task}", ":best", ":latest", "toys:", "Slider", "noop"),
        *("ws://", ",chunk=", ",weights=ema", ",normalize=", ",load=", "3", "x" * 300),
    ).filter(lambda text: text.lstrip(" ")[:1] not in "/~" and ".." not in text)
)
def test_any_reference_is_found_or_refused(tmp_path_factory, text):
    base = tmp_path_factory.getbasetemp() / "references"
    if not base.exists():
        (base / "run").mkdir(parents=True)
        for name in ("a.pt", "run/model_3.pt", "a.pt,chunk=3"):
            (base / name).write_text(name)
    with suppress(PolicyEvalError):
        source = locate(text, base, "run")
        assert source.path is None or source.path.exists()
        assert source.path or source.policy is not None or source.plan.reference.startswith(("noop", "ws://"))


@seeded
@given(st.floats(allow_nan=False, allow_infinity=False), st.text())
def test_a_tools_number_comes_back_exactly_whatever_details_follow(value, details):
    assert parse_result(f"{EvalTool.format_result(value)}\n{details}").value == value


JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.sampled_from([0, 3, -1, 10**400, "3"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["prompt", "completion", "x"]), inner),
    max_leaves=6,
)


@seeded
@given(
    st.one_of(
        JSON, st.fixed_dictionaries({"x": st.fixed_dictionaries({"prompt": JSON, "completion": st.just(1)})})
    ).map(json.dumps)
)
@example("[" * 100_000)
@example('{"x": {"prompt": 1%s, "completion": 1}}' % ("0" * 400))
def test_a_price_table_holds_only_prices_or_is_refused(tmp_path_factory, text):
    (path := tmp_path_factory.getbasetemp() / "prices.json").write_text(text)
    with suppress(PolicyEvalError):
        for price in read_prices(path).values():
            assert all(0 <= float(price[kind]) < math.inf for kind in ("prompt", "completion"))


@settings(seeded, max_examples=10)
@given(st.lists(made_of(*" '\"\\$`!*~#;=,<\n\té日\udcff", "a"), min_size=20, max_size=20))
def test_a_shell_reads_a_printed_command_back(words):
    printed = subprocess.check_output(["bash", "-c", command_line(["printf", "%s\\0", *words]).encode()])
    assert printed.decode(errors="surrogateescape").split("\0")[:-1] == words


@pytest.mark.parametrize(
    ("given", "names"),
    [
        (["a/wind.pt", "b/wind.pt", "gale.pt"], ["wind-1", "wind-2", "gale"]),
        (["a/wind.pt", "b/wind.pt", "wind-1.pt"], ["wind-1", "wind-2", "wind-1-3"]),
    ],
)
def test_every_adversary_gets_a_name_of_its_own(given, names):
    adversaries = read_adversaries(given, Path(), Settings({}, {}, Path(), Path()))
    assert {name: each.value for name, each in adversaries.items()} == dict(zip(names, given, strict=True))

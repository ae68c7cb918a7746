"""The cases file as people edit and save it."""

import json

import pytest
from harness import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from plans import PLAN
from search_toys import CONDITIONS

from pytest_policyeval import PolicyEvalError, vary
from pytest_policyeval.schema.cases.case import NAME, PinnedCase, Place, episodes_of, name_from
from pytest_policyeval.schema.cases.file import as_json, cases_in, read_cases

CASE = {
    "name": "slip",
    "evaluation": "Ledge",
    "note": "glatt, für 95 N",
    "conditions": {"push": 95, "ground": "ice"},
    "seeds": [3, 4],
    "batch": {"number": 0, "width": 8, "row": 3, "rows": 8},
}
TEXT = json.dumps({"cases_version": 1, "cases": [CASE]}, indent=2, ensure_ascii=False)


def read(tmp_path, content):
    path = tmp_path / "falls.json"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_cases(path, {"Ledge": CONDITIONS})


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n"),
        json.dumps(json.loads(TEXT), sort_keys=True),
    ],
    ids=["byte-order mark", "UTF-16", "Windows line ends", "other key order"],
)
def test_other_ways_of_saving_it_give_the_same_cases(tmp_path, saved):
    assert read(tmp_path, saved) == read(tmp_path, TEXT)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 3}, 'unknown field "seed". Did you mean "seeds"'),
        ({"seeds": []}, 'the length of "seeds" must be a whole number from 1'),
        ({"seeds": [1, 1]}, '"seeds" has 1 twice'),
        ({"seeds": ["1"]}, 'each of "seeds" must be a whole number'),
        ({"known": "false"}, '"known" must be true or false, without quotes, not "false"'),
        ({"must_succeed": 0}, '"must_succeed" must be a share above 0'),
        ({"must_succeed": 90}, '"must_succeed" must be a share above 0 and at most 1'),
        ({"conditions": {"psuh": 1}}, '"conditions" has "psuh", which Ledge does not declare'),
        ({"conditions": {"push": "95 N"}}, "\"conditions\": push must be a finite number, not '95 N'"),
        ({"conditions": {"push": float("nan")}}, '"conditions": push must be a finite number'),
        ({"conditions": {"stairs": 1.5}}, '"conditions": stairs must be a whole number'),
        ({"conditions": {"ground": "Ice"}}, "\"conditions\": ground must be one of 'stone'"),
        ({"batch": CASE["batch"] | {"row": 8}}, '"batch": row must be a whole number from 0 to 7'),
        ({"drawn": ["gust"]}, '"drawn" has "gust"'),
        ({"start": {"x": None}}, '"start": x must be a finite number, not null'),
        ({"evaluation": "ledge"}, '"evaluation" is "ledge", which is none of \'Ledge\''),
    ],
)
def test_a_mistake_names_the_case_and_the_field(tmp_path, change, message):
    with pytest.raises(PolicyEvalError, match=f'in the case "slip" of .*falls.json, .*{message}'):
        read(tmp_path, json.dumps({"cases_version": 1, "cases": [CASE | change]}))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.replace('"ice"', '"ice",'), "is not valid JSON: .* line 1[01]"),
        (TEXT.replace('"push": 95', '"push": 95, "push": 0'), '"conditions" has "push" twice'),
        (TEXT.replace('"cases": [', '"cases": [], "cases": ['), 'the file has "cases" twice'),
        (TEXT.replace('"cases_version": 1', '"cases_version": 2'), "needs a later release"),
        (TEXT.replace('"slip"', '"slip]; rm"'), '"name" must be up to 100 of the characters'),
        (TEXT.replace('"name": "slip",', ""), 'in case 1 of .*"name" is missing'),
        (TEXT.encode("cp1252"), "is not in UTF-8"),
        (json.dumps({"cases_version": 1, "cases": [CASE, CASE]}), '"name" is that of an earlier case'),
        (json.dumps({"cases_version": 1, "cases": [CASE] * 1001}), "the most is 1,000"),
        (json.dumps([CASE]), "is no cases file"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(PolicyEvalError, match=message):
        read(tmp_path, content)


def test_a_missing_file_is_not_an_empty_one(tmp_path):
    with pytest.raises(PolicyEvalError, match="there is no cases file"):
        read_cases(tmp_path / "fals.json", {})


NUMBERS = st.floats(-1e300, 1e300)
CASES = st.builds(
    PinnedCase,
    name=st.from_regex(r"[A-Za-z0-9][\w.-]{0,9}", fullmatch=True, alphabet="aZ09_.-"),
    evaluation=st.text(),
    conditions=st.dictionaries(st.text(), NUMBERS | st.integers(-99, 99) | st.text(), max_size=3),
    seeds=st.lists(st.integers(0, 2**32 - 1), min_size=1, max_size=5, unique=True).map(tuple),
    place=st.builds(Place, st.integers(0, 10**6), st.just(7), st.integers(0, 6), st.integers(1, 7)),
    must_succeed=st.floats(0.01, 1),
    known=st.booleans(),
    note=st.text(),
    start=st.dictionaries(st.text(), NUMBERS, max_size=3),
)


@settings(derandomize=True, database=None, max_examples=50)
@given(CASES)
def test_a_case_survives_being_written_and_read_and_runs_each_of_its_seeds(case):
    assert cases_in(json.loads(json.dumps([as_json(case)])), "falls.json") == [case]
    episodes = episodes_of(case, PLAN)
    assert tuple(batch.seeds[row] for batch, row in episodes) == case.seeds
    assert all(row < batch.counted <= batch.width == 7 for batch, row in episodes)
    assert (episodes[0].batch.number, episodes[0].row) == (case.place.number, case.place.row)


def test_the_example_in_the_docs_is_a_valid_file(tmp_path):
    page = (ROOT / "docs" / "pinned-cases.md").read_text()
    (tmp_path / "falls.json").write_text(page.partition("```json")[2].partition("```")[0])
    (case,) = read_cases(
        tmp_path / "falls.json", {"Walk": {"friction": vary.Friction(0, 1), "payload": vary.Real(0, 1)}}
    )
    assert (case.needed, case.place.width) == (3, 1)


def test_different_texts_give_different_valid_names():
    names = [name_from(text) for text in ("ground-氷", "ground-砂", "-", "x" * 200, "x" * 201, "push-95")]
    assert (len(set(names)), all(map(NAME.fullmatch, names)), names[-1]) == (6, True, "push-95")

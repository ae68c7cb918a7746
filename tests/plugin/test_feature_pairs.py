"""Every pair of features gives the true answer, with a weak policy and with a strong one, or is refused clearly."""

import random
from contextlib import ExitStack
from itertools import combinations

import numpy as np
import pytest
from feature_runs import FEATURES, FeatureRun
from policy_server import packed, server
from ramp import STRONG, WEAK

# What the message of each refused pair must say.
REFUSED = {
    ("stored", "bisect"): "fresh seeds, which a stored run lacks",
    ("select", "bisect"): "either selects a checkpoint or bisects them",
    ("select", "ray"): "does not run on Ray",
    ("bisect", "ray"): "does not run on Ray",
    ("xdist", "ray"): "two ways to spread the same batches",
}


def quick_pairs():
    """Return pairs that have each feature once, and are not refused."""
    rng = random.Random(0)
    while True:
        order = rng.sample(FEATURES, len(FEATURES))
        pairs = {tuple(sorted(pair, key=FEATURES.index)) for pair in zip(order[::2], order[1::2], strict=True)}
        if pairs.isdisjoint(REFUSED):
            return pairs


def all_pairs():
    quick = quick_pairs()
    for pair in combinations(FEATURES, 2):
        marks = [pytest.mark.slow] * (pair not in quick) + [pytest.mark.ray] * ("ray" in pair)
        yield pytest.param(pair, marks=marks, id="+".join(pair))


@pytest.fixture(scope="module")
def servers():
    def answering(strength):
        return server(lambda request, connection: packed(np.array([strength])))

    with ExitStack() as stack:
        yield {strength: stack.enter_context(answering(strength)) for strength in (STRONG, WEAK)}


@pytest.mark.parametrize("pair", list(all_pairs()))
def test_a_pair_gives_the_true_answer_or_is_refused(pair, project, servers, request):
    cluster = None
    if "ray" in pair:
        cluster, project = request.getfixturevalue("cluster"), request.getfixturevalue("remote")
    features = FeatureRun(project, pair, servers, cluster)
    if "cases" in pair:
        features.pin_a_failure()
    # The checkpoints keep their names, so whatever the red run leaves behind is wrong for the green one.
    for red in (True, False):
        if "stored" in pair:
            features.store_baseline(red)
        outcome = features.run(red)
        if pair in REFUSED:
            assert (outcome.code, outcome.says(REFUSED[pair])) == (2, True)
            assert not (project.path / "results" / "report.json").exists()
            return
        features.assert_true(outcome, red)
        if red and "selection_of_tests" in pair:
            features.assert_true(features.run(red, "--last-failed"), red)
        if red and "cache" in pair:
            features.assert_true(features.run(red), red)

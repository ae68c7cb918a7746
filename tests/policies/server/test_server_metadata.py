"""What servers say about themselves: in the reports, and as a test of replicas."""

import json
from collections import Counter as Tally

import jsonschema
import msgpack
import numpy as np
import pytest
from harness import ROOT
from policy_server import answer_all, listening, server
from served_toys import answer, episodes, local
from toys import RULE

from pytest_policyeval import PolicyEvalError
from pytest_policyeval.policies.calling.server.metadata import as_json

pytestmark = pytest.mark.filterwarnings("ignore:.*is a server")


def test_every_report_names_the_served_checkpoint(project):
    metadata = {
        "reset_pose": {b"__ndarray__": True, b"data": np.zeros(2).tobytes(), b"dtype": "<f8", b"shape": [2]},
        "limits": {1: float("inf"), 2: b"\xff", 3: 3, 4: 4},
        "hf_token": "hunter2",
        "train": {"checkpoint_dir": "runs/<b>pi0</b>/29999\x1b[2J"},
    }
    project.write("test_eval.py", RULE)
    with server(answer, msgpack.packb(metadata)) as address, server(answer) as silent:
        run = project.run(f"--policy={address},concurrency=2", f"--compare={silent}", "--episodes=2")
    assert run.code == 0
    schema = json.loads((ROOT / "pytest_policyeval" / "reports" / "report.schema.json").read_text())
    jsonschema.validate(project.report(), schema)
    described = project.evaluation()["result"]["checkpoint"]["server"]
    assert (described["protocol"], described["addresses"], described["concurrency"]) == ("openpi", [address], 2)
    assert described["metadata"] == {
        "reset_pose": [0, 0],
        "limits": {"1": "inf", "2": "\\xff", "3": 3, "4": 4},
        "hf_token": "(hidden)",
        "train": metadata["train"],
    }
    named = "train.checkpoint_dir=runs/<b>pi0</b>/29999\\x1b[2J"
    assert run.says(f"says {named}", "sent no metadata, so its checkpoint is not known")
    assert f"says `{named}" in (project.results / "summary.md").read_text()
    assert named.replace("<", "&lt;").replace(">", "&gt;") in (project.results / "report.html").read_text()


def test_replicas_share_the_requests_and_may_differ_in_their_host():
    served = Tally()

    def replica_on(host):
        def counted(request, connection):
            served[host] += 1
            return answer(request, connection)

        return server(counted, msgpack.packb({"checkpoint": "run/100", "hostname": host}))

    with replica_on("a") as first, replica_on("b") as second, pytest.warns(UserWarning, match="agree in 'checkpoint'"):
        remote = episodes(f"{first}+{second}")
    assert remote == episodes(local)
    assert served.keys() == {"a", "b"}
    assert served.total() == 2 * (2 + 3 + 4 + 5)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"checkpoint": "run/100"}, {"checkpoint": "run/200"}),
        ({"config": {"time": 1}}, {"config": {"time": 2}}),
        ({"mean": list(range(1000))}, {"mean": list(range(1, 1001))}),
        ({}, {"step": 5}),
    ],
)
def test_servers_of_different_checkpoints_are_not_one_policy(first, second):
    with server(answer, msgpack.packb(first)) as a, server(answer, msgpack.packb(second)) as b:
        message = f"{a} and {b} are not replicas of one policy: in their metadata, '{next(iter(second))}' is"
        with pytest.raises(PolicyEvalError, match=message):
            episodes(f"{a}+{b}")


@pytest.mark.parametrize("key", ["accessToken", "aws_secret_access_key", "api_keys", "Authorization", "db_passwd"])
def test_secrets_are_hidden(key):
    assert as_json({key: ["hunter2"], "tokenizer": "paligemma"}) == {key: "(hidden)", "tokenizer": "paligemma"}


def test_one_address_that_leads_to_different_checkpoints_is_refused():
    steps = iter(range(100))

    def handle(connection):
        connection.send(msgpack.packb({"step": next(steps)}))
        answer_all(connection, answer)

    with listening(handle) as address, pytest.raises(PolicyEvalError, match="other metadata on another connection"):
        episodes(address)

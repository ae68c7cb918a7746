"""Names of tasks, checks and files may hold anything, and stay what they are in file names and commands."""

import torch
from toys import RULE

NAMES = ['../a, "b"', "=é <c>'s", "日本", "中国", "d::e[f]"]
MARKER = f"""
pytestmark = pytest.mark.policyeval(task=dict.fromkeys({NAMES!r}, Slider()), episodes=2, load=lambda file: solves_0)
"""


def test_traces_stay_in_the_results_folder_and_every_printed_replay_finds_its_episode(project):
    project.write('=my, "odd" <é>/test_it\'s.py', RULE, MARKER)
    torch.save({}, project.path / '=a, "b" <é>\'s.pt')
    run = project.run('--policy==a, "b" <é>\'s.pt', "--policy-traces", "-o", "pythonpath=.")
    assert [evaluation["name"] for evaluation in project.report()["evaluations"]] == NAMES
    folders = {project.results / evaluation["traces"] for evaluation in project.report()["evaluations"]}
    assert folders == set((project.results / "traces").iterdir())
    assert len(folders) == len(NAMES)
    assert {row["checkpoint"] for row in project.rows()} == {"'=a, \"b\" <é>'s.pt"}
    replays = [words for words in run.commands() if words[0].endswith("episode-0]") and "--pdb" not in words]
    assert len(replays) == len(NAMES)
    again = project.run(*(words[0] for words in replays), *replays[0][1:], "-o", "pythonpath=.")
    assert (again.code, again.says(*(f"REPLAY {name} episode 0" for name in NAMES))) == (1, True)

import io
import shlex
import shutil
import time
from dataclasses import replace
from urllib.parse import unquote

import pytest
from harness import ROOT, Project
from PIL import Image
from playwright.sync_api import expect
from search_toys import CONDITIONS, Ledge, mended, stays_on
from summaries import HOSTILE, evaluation_of, named, problem_row, row, solving
from sweep_toys import LIFT, LOAD, lifted, strong, weak
from training_runs import Constant, Reach, reaches

from pytest_policyeval import GateFailed, evaluate
from pytest_policyeval.base.formatting import likely, percent, points, printable
from pytest_policyeval.reports.advice import replay_command
from pytest_policyeval.reports.html.page import report_html
from pytest_policyeval.reports.wording import number
from pytest_policyeval.results.summary import Gate, RunSummary
from pytest_policyeval.schema.recordings import FAILURE, Clip, Recording


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("html"))
    shutil.copytree(ROOT / "examples" / "cartpole", project.path, dirs_exist_ok=True)
    assert project.run("--policy=old.pt", "--compare=new.pt", "--policy-record=3").code == 1
    return project


def failing(*evaluations):
    return RunSummary(evaluations, passed=False)


def recorded(evaluation, episode, *, name="x", no_video=None):
    """With a recording of the policy, in which the signal is the step's number."""
    jpeg = io.BytesIO()
    Image.new("RGB", (32, 24)).save(jpeg, "JPEG")
    steps = range(1, 101)
    frames = [] if no_video else [(0, jpeg.getvalue())]
    clip = Clip(100, 0.02, frames, steps, {name: steps}, {"push": [None, float("nan"), *[0.5] * 98]}, [None] * 100)
    recording = Recording("policy", episode, FAILURE, {"mcap": f"recordings/{printable(name)}.mcap"}, no_video)
    return replace(evaluation, recordings=[recording], clips={("policy", episode): clip})


def column(page, title):
    """The visible cells under the first header with this title."""
    position = page.locator(".episode-table thead tr:last-child th").all_inner_texts().index(title)
    return page.locator(f".episode-table tbody td:nth-child({position + 1})").all_inner_texts()


def sort_by(page, title):
    page.locator(".episode-table th button", has_text=title).first.click()


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_page_says_early_who_wrote_it():
    start = report_html(failing(named("x" * 500))).encode()[:200]
    assert b'<meta name="generator" content="policyeval">' in start


def test_the_numbers_agree_with_report_json_without_scripts(visit, cartpole):
    page, report = visit(cartpole.results / "report.html", java_script_enabled=False), cartpole.evaluation()
    expect(page.locator("h1")).to_contain_text("Failed")
    for gate in report["gates"]:
        expect(page.locator("header")).to_contain_text(f"{gate['name']} {gate['message']}")
    for role, result in (("policy", report["result"]), ("baseline", report["baseline"])):
        expect(page.locator(f".rate[data-role={role}] p")).to_have_text(
            f"{percent(result['rate'])} {result['checkpoint']['reference']} succeeded in {result['succeeded']} of 100, "
            f"likely {likely(result['low'], result['high'])}"
        )
        drawn = page.locator(f".rate[data-role={role}] .range")
        ends = [float(drawn.get_attribute(end).rstrip("%")) / 100 for end in ("x1", "x2")]
        assert ends == pytest.approx([result["low"], result["high"]], abs=1e-4)
    difference = points(*(report["comparison"][key] for key in ("difference", "low", "high")))
    expect(page.locator(".difference")).to_contain_text(f"Worse than the baseline {difference}")
    expect(page.locator(".gate-label")).to_have_text("gate 90%")
    for name, check in report["result"]["checks"].items():
        expect(page.locator(".checks tr", has_text=name).locator("td").first).to_have_text(f"{check['count']}/100")
    sizes = [str(len(group["episodes"])) for group in report["result"]["failure_groups"]]
    expect(page.locator(".groups b")).to_have_text(sizes)
    expect(page.locator(".next code")).to_have_text([step["command"] for step in report["next"] if step["command"]])
    expect(page.locator("[data-unscripted]")).to_be_visible()
    expect(page.locator("button:visible")).to_have_count(0)


def test_both_sides_of_a_regression_play(visit, cartpole):
    page = visit(cartpole.results / "report.html")
    expect(page.locator(".viewer h4")).to_contain_text("regressed")
    page.get_by_label("Camera frames").check()
    screens = page.locator(".screen img:visible")
    expect(screens).to_have_count(2)
    page.get_by_label("Step").fill("0")
    first_frames = [screen.get_attribute("src") for screen in screens.all()]
    page.get_by_role("button", name="Play").click()
    for screen, frame in zip(screens.all(), first_frames, strict=True):
        expect(screen).not_to_have_attribute("src", frame)
    page.get_by_role("button", name="Pause").click()
    assert all(screen.evaluate("image => image.decode().then(() => image.naturalWidth)") for screen in screens.all())
    paused_at = page.locator(".clock").inner_text()
    page.wait_for_timeout(150)
    assert page.locator(".clock").inner_text() == paused_at
    expect(page.locator(".plot b", has_text="pole angle")).to_be_visible()
    links = [unquote(link.get_attribute("href")) for link in page.locator(".files a").all()]
    assert [(cartpole.results / link).is_file() for link in links] == [True] * max(6, len(links))


def test_the_table_sorts_filters_and_agrees_with_the_csv(visit, cartpole):
    page = visit(cartpole.results / "report.html", viewport={"width": 375, "height": 700}, color_scheme="dark")
    assert fits(page)
    rows = [each for each in cartpole.rows() if each["role"] == "policy"]
    for reverse in (False, True):
        sort_by(page, "Reward")
        expected = sorted(rows, key=lambda each: float(each["total_reward"]), reverse=reverse)[:15]
        assert column(page, "Episode") == [each["episode"] for each in expected]
        assert column(page, "Reward") == [number(float(each["total_reward"])) for each in expected]
        for cell, each in zip(column(page, "Recording"), expected, strict=True):
            assert (each["recording"].rpartition("/")[2] or "not recorded") in cell
    sort_by(page, "Episode")
    page.get_by_label("Outcome", exact=True).select_option("regressed")
    page.locator(".episode-table").get_by_label("Next page").click()
    assert column(page, "Episode") == [str(n) for n in cartpole.evaluation()["comparison"]["regressed"][15:30]]
    page.get_by_label("Outcome", exact=True).select_option("")
    page.get_by_label("Ending", exact=True).select_option("off the track")
    assert column(page, "Episode") == [each["episode"] for each in rows if each["ended_by"] == "off the track"][:15]


def test_the_plots_play_where_there_is_no_video(visit):
    page = visit(failing(recorded(evaluation_of(solving(70)), 80, no_video="there is no OpenGL")))
    expect(page.locator(".no-screen")).to_have_text("No video: there is no OpenGL")
    page.get_by_label("Step").fill("40")
    expect(page.locator(".plot figcaption span")).to_have_text(["40", "0.5", "\N{EN DASH}"])
    page.get_by_label("Speed").select_option("4")
    page.get_by_role("button", name="Play").press("Enter")
    expect(page.locator(".plot .cursor").first).to_have_attribute("x1", "100.00")
    expect(page.get_by_role("button", name="Play")).to_be_visible()


def test_a_run_with_many_videos_keeps_the_first_and_every_plot(visit):
    evaluation = recorded(evaluation_of(solving(70)), 80)
    clip = evaluation.clips["policy", 80]
    heavy = replace(clip, frames=[*clip.frames, (101, bytes(13_000_000))])
    page = visit(failing(*[replace(evaluation, clips={("policy", 80): heavy})] * 2))
    first, second = page.locator(".viewer").all()
    expect(first.locator(".screen img")).to_be_visible()
    expect(second.locator(".no-screen")).to_contain_text("Open the files below")
    expect(second.locator(".plot")).to_have_count(3)


def test_an_episode_is_chosen_by_key_or_pointer_and_its_command_is_copied(visit):
    evaluation = evaluation_of(solving(70), solving(87), label="it's 1.pt")
    page = visit(failing(evaluation), permissions=["clipboard-read", "clipboard-write"])
    heading, grid = page.locator(".viewer h4"), page.locator("canvas")
    grid.click(position={"x": 5, "y": 5})
    grid.press("ArrowRight")
    expect(heading).to_have_text("Episode 1 seed 1001 ✓ both succeeded")
    page.locator(".viewer").get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    copied = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    assert copied == ["pytest", "test_1.py::test_rule[Toy-episode-1]", "--policy=it's 1.pt"]
    page.get_by_role("button", name="Regressed 17").click()
    expect(heading).to_have_text("Episode 70 seed 1070 ▼ regressed")
    expect(page.locator(".no-screen")).to_have_text(["not recorded"] * 2)
    page.get_by_role("link", name="See the worst").click()
    expect(heading).to_contain_text(f"Episode {evaluation.policy.failure_groups[0].rows[0].number} ")
    expect(heading).to_be_focused()


def test_users_text_stays_text(visit):
    def tags(page):
        return page.evaluate("[...document.querySelectorAll('*')].map(node => node.tagName)")

    def page_of(text):
        evaluation = recorded(named(text), 70, name=text)
        return evaluation, visit(failing(evaluation, evaluation), viewport={"width": 375, "height": 700})

    text = " ".join([*HOSTILE, "W" * 90])
    evaluation, page = page_of(text)
    assert tags(page) == tags(page_of("plain")[1])
    for place in ("header", "nav", "h2", ".notice", ".checks", ".groups", ".who", ".answers", ".plot", ".tested"):
        assert printable(text) in page.locator(place).first.text_content()
    command = replay_command(evaluation, evaluation.policy.rows[70])
    assert page.locator(".viewer code").first.text_content() == command
    assert unquote(page.locator(".files a").first.get_attribute("href")) == f"./recordings/{printable(text)}.mcap"
    assert fits(page)


def test_evaluations_that_lack_something(visit):
    free = [row(episode, None, total_reward=0.0) for episode in range(3)]
    page = visit(
        failing(
            evaluation_of(free, free, name="No rule"),
            evaluation_of(solving(1, 1), name="One", gates=[Gate("test_gate", "passed", "", (0.5, 1.0))]),
            evaluation_of([problem_row(episode) for episode in range(8)], solving(8, 8), name="Broken"),
        )
    )
    expect(page.locator("header")).to_contain_text("No gate failed, but another test did.")
    no_rule, one, broken = page.locator("article").all()
    expect(no_rule.locator(".success")).to_contain_text("with no rule, there is no success rate")
    expect(no_rule.locator(".difference, .command, .viewer .badge")).to_have_count(0)
    expect(one.locator(".gate-label")).to_have_text(["gate 50%", "gate 100%"])
    expect(one.locator(".side")).to_have_count(1)
    expect(broken.locator(".notice").first).to_contain_text("simulation problem in 8 of 8")
    expect(broken.locator(".viewer")).to_contain_text("simulation problem (the action was not finite) after")
    expect(broken.locator(".footnote")).to_contain_text("Left out: 8 episodes")


def test_100_000_episodes_load_and_sort(visit, tmp_path):
    policy, baseline = ([row(episode, episode % every > 0) for episode in range(100_000)] for every in (7, 10))
    evaluation = evaluation_of(policy, baseline)
    page = visit(failing(evaluation))
    assert (tmp_path / "report.html").stat().st_size < 8e6
    assert page.locator("*").count() < 2000
    expect(page.locator("[data-mark=regressed] b")).to_have_text(f"{len(evaluation.comparison.regressed):,}")
    started = time.monotonic()
    sort_by(page, "Reward")
    sort_by(page, "Reward")
    assert time.monotonic() - started < 10
    best = sorted(policy, key=lambda each: -each.total_reward)[:15]
    assert column(page, "Episode") == [str(each.number) for each in best]
    page.locator("canvas").press("End")
    expect(page.locator(".viewer code")).to_have_text(replay_command(evaluation, policy[-1]))


def centres_of(page, selector):
    boxes = [each.bounding_box() for each in page.locator(selector).all()]
    return [(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2) for box in boxes]


def test_a_sweep_is_drawn_to_scale_on_a_narrow_screen(visit, tmp_path):
    evaluate(weak, LIFT, compare=strong, rules=lifted, conditions=LOAD, sweep="load=0:50:6", out=tmp_path, record=0)
    page = visit(tmp_path / "report.html", viewport={"width": 360, "height": 800}, java_script_enabled=False)

    def centres(selector):
        return centres_of(page, f".sweep {selector}")

    (_, full), _, (_, zero) = centres("line.tick")
    for role, rates in (("policy", [1, 0.9, 0.8, 0.7, 0.6, 0.5]), ("baseline", [1, 1, 1, 0.9, 0.8, 0.7])):
        xs, ys = zip(*centres(f".curve.{role} circle"), strict=True)
        assert [(zero - y) / (zero - full) for y in ys] == pytest.approx(rates, abs=0.005)
        ((middle, _),) = centres(f".envelope.{role} line")
        assert middle == pytest.approx((xs[0] + xs[rates.index(0.9)]) / 2, abs=1)
    assert 0 < xs[0] < xs[-1] < 360
    assert [x for x, _ in centres("svg text.worse")] == pytest.approx(xs[1:], abs=1)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_bisection_is_drawn_over_its_steps_on_a_narrow_screen(visit, tmp_path):
    steps = (0, 100, 400, 500)
    for step, action in zip(steps, (-1, 0.5, 2, -1), strict=True):
        (tmp_path / f"<b>_{step}.pt").write_text(str(action))
    options = {"rules": [reaches], "load": Constant, "episodes": 4, "record": 0, "out": tmp_path / "out"}
    with pytest.raises(GateFailed):
        evaluate(None, Reach(), bisect=tmp_path / "*.pt", **options)
    page = visit(tmp_path / "out" / "report.html", viewport={"width": 360, "height": 800}, java_script_enabled=False)
    (_, zero), _, (_, full) = centres_of(page, ".choice line.tick")
    xs, ys = zip(*centres_of(page, ".choice circle"), strict=True)
    assert [(zero - y) / (zero - full) for y in ys] == pytest.approx([0, 0.5, 1, 0], abs=0.1)
    assert [500 * (x - xs[0]) / (xs[-1] - xs[0]) for x in xs] == pytest.approx(steps, abs=2)
    assert [x for x, _ in centres_of(page, ".choice line.nominal")] == pytest.approx(xs[2:], abs=1)
    assert page.locator(".choice text.mark").all_text_contents() == ["last good", "first bad"]
    expect(page.locator(".choice p").first).to_contain_text("<b>_500.pt is the first bad checkpoint")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_regression_that_a_search_found_plays_beside_the_baselines_run(visit, tmp_path):
    def look(evaluation):
        evaluation.search(budget=64, regression=True)

    options = {"conditions": CONDITIONS, "set": {"ground": "ice", "push": 0}, "episodes": 2, "record": 1}
    evaluate("search_toys:weak", Ledge(), compare=mended, rules=[stays_on], gates=[look], out=tmp_path, **options)
    page = visit(tmp_path / "report.html", viewport={"width": 390, "height": 800})
    case = page.locator(".search .case")
    expect(case).to_contain_text("stairs = 9 (all else nominal): 128 of 128 fresh seeds (the baseline: 0)")
    expect(case.locator(".side b")).to_have_text(["policy", "baseline"])
    case.get_by_label("Step").fill("0")
    expect(case.locator(".clock")).to_contain_text("step 0 of 1")
    assert case.evaluate("node => node.scrollWidth <= node.clientWidth")

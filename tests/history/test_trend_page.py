"""`policyeval report --html`, on real runs and in a browser whose scripts are off."""

import os
import shutil
from pathlib import Path

import pytest
from harness import ROOT
from histories import on_day, report, store, stricter_rule
from summaries import HOSTILE
from toys import Slider

from pytest_policyeval.base.formatting import printable
from pytest_policyeval.cli.main import main

FIRST = ROOT / "tests" / "released" / "1" / "results"


@pytest.fixture
def draw(browser, capsys):
    """Writes the page and opens it. The test fails if it logs anything or asks for anything but a local file."""
    context = browser.new_context(offline=True, java_script_enabled=False, viewport={"width": 390, "height": 800})
    page, complaints = context.new_page(), []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda sent: sent.url.startswith(("data:", "file:")) or complaints.append(sent.url))

    def draw(*arguments):
        done = report(capsys, *arguments, "--html=site/trend.html")
        assert done.code == 0, done.output
        page.goto(Path("site/trend.html").absolute().as_uri())
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        return page

    yield draw
    context.close()
    assert complaints == []


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def labels(page):
    return [title.partition(": ")[0] for title in texts(page, ".point title")]


def drawn(page, selector, attribute):
    """The rates that these heights stand for, read from the chart's own grid."""
    bottom, *_, top = (float(line.get_attribute("y1")) for line in page.locator(".grid").all())
    return [(bottom - float(each.get_attribute(attribute))) / (bottom - top) for each in page.locator(selector).all()]


def test_the_points_are_the_policys_rates_in_order_of_time(draw):
    days = {"runs/a": 3, "runs/b": 1, "runs/c": 2}
    reports = {day: store(name, 6 * day, against=1, seed=day, stated=on_day(day)) for name, day in days.items()}
    results = [reports[day]["evaluations"][0]["result"] for day in (1, 2, 3)]
    page = draw("runs")
    assert labels(page) == ["solves_6.txt", "solves_12.txt", "solves_18.txt"]
    for key, selector, attribute in [("rate", "circle", "cy"), ("low", ".range", "y1"), ("high", ".range", "y2")]:
        assert drawn(page, selector, attribute) == pytest.approx([result[key] for result in results], abs=0.001)
    assert (page.locator(".join").count(), page.locator(".change, .unchecked, script").count()) == (2, 0)


def test_the_first_tag_orders_the_runs_and_another_parts_them(draw):
    for day, (step, lr) in enumerate([(1000, 1), (200, 1), (30, 1), (200, 2)], 1):
        store(f"runs/{day}", day, tag={"step": step, "lr": lr}, stated=on_day(day, str(day) * 40, dirty=day == 2))
    store("runs/untagged", 9, tag={"lr": 1}, stated=on_day(9))
    page = draw("runs", "--by=tag:step,tag:lr")
    assert texts(page, "article h2") == ["Slider · lr=1", "Slider · lr=2"]
    assert labels(page) == ["30", "200", "1000", "-", "200"]
    assert (page.locator(".join").count(), texts(page, ".badge")) == (2, ["no step"])
    assert labels(draw("runs", "--by=git:commit"))[:3] == ["11111111", "22222222 (dirty)", "33333333"]


def test_links_are_relative_and_users_text_stays_text(draw):
    folder, text = "runs/a #1?%20é:<b>", " ".join(HOSTILE)
    store(folder, 5, task={text: Slider()}, tag={"note": text})
    page = draw("runs", "--by=tag:note")
    assert texts(page, "article h2") == [printable(text)]
    assert printable(text) in texts(page, "td")
    assert page.locator("script, img").count() == 0
    for selector in (".point circle", ".run a", ".runs a"):
        page.locator(selector).click()
        page.wait_for_url("**/report.html")
        assert "solves_5.txt" in page.locator("main").inner_text()
        page.go_back()
    assert page.locator(".run a").get_attribute("href").startswith("../runs/")


def test_a_change_of_the_rules_or_the_task_breaks_the_line(draw):
    longer = Slider()
    longer.time_limit = 2.0
    store("runs/1", 1)
    store("runs/2", 2, batch=5, seed=1)
    store("runs/3", 3, rules=stricter_rule())
    store("runs/4", 4, rules=stricter_rule(), task=longer)
    page = draw("runs")
    assert (page.locator(".join").count(), page.locator(".change").count()) == (1, 2)
    rules, task = texts(page, ".changed")
    assert "the rules changed in code" in rules
    assert "the most steps was 10, and is 20" in task
    assert "different tasks" in texts(page, ".notice b")


def test_an_early_stop_has_no_interval(draw):
    stopped = store("run", 1000, episodes=400, batch=20, require_success=0.5, early_stop=True)
    assert stopped["evaluations"][0]["stopped_early"]
    page = draw("run", "--metrics=total_reward")
    assert (page.locator(".point.stopped").count(), page.locator(".range").count()) == (2, 0)
    assert "[" not in "".join(texts(page, "td"))
    assert texts(page, ".notice b") == texts(page, ".badge") == ["stopped early"]


def test_a_copy_and_a_comparison_are_no_further_runs(draw):
    store("runs/old", 5)
    store("runs/new", 10)
    store("runs/new again", 10)
    shutil.copytree("runs/old", "runs/copy", ignore=shutil.ignore_patterns("*.html"))
    assert main(["compare", "runs/new", "runs/old", "--out=runs/comparison"]) == 0
    page = draw("runs")
    assert [link.get_attribute("href") for link in page.locator(".point").all()] == [
        f"../runs/{name}/report.html" for name in ("old", "new", "new%20again")
    ]


def test_a_comparison_of_a_run_without_a_time_is_no_further_run(draw):
    shutil.copytree(FIRST, "runs/first")
    assert main(["compare", "runs/first", "runs/first", "--out=runs/comparison"]) == 0
    assert draw("runs").locator(".point").count() == draw(FIRST).locator(".point").count() > 0


def test_a_run_of_the_first_release_stands_first_and_is_marked(draw):
    page = draw(FIRST)
    assert texts(page, ".point.unplaced:not([href]) title")[0].startswith("new.txt: 6 of 8")
    assert texts(page, ".badge") == ["no time", "no report.html"]
    store("runs/a", 1)
    store("runs/b", 2, stated={"time": None})
    page = draw("runs")
    assert (labels(page), page.locator(".join").count()) == (["solves_2.txt", "solves_1.txt"], 0)


def test_a_line_is_dotted_where_a_change_cannot_be_ruled_out(draw):
    store("runs/a", 1)
    evaluations = store("runs/b", 2)["evaluations"]
    del evaluations[0]["tested"]["fingerprints"]
    store("runs/b", 2, stated={"evaluations": evaluations})
    page = draw("runs")
    assert (page.locator(".join.unchecked").count(), page.locator(".change").count()) == (1, 0)


def test_the_mean_reward_stands_in_where_there_is_no_rule(draw):
    mean = store("runs/a", 10, task={"free": Slider()}, rules=())["evaluations"][0]["result"]["metrics"]["total_reward"]
    store("runs/b", 10, task={"judged": Slider()})
    page = draw("runs", "--metrics=speed")
    assert texts(page, "figcaption") == ["Mean total_reward", "Success rate", "Mean speed"]
    assert texts(page, ".point title")[0].endswith("{mean:.4g} [{low:.4g}, {high:.4g}]".format(**mean))


def test_only_an_earlier_page_is_replaced(capsys):
    store("run", 5)
    Path("mine.html").write_text("mine")
    shutil.copy("run/report.html", "copied.html")
    for name in ("mine.html", "copied.html", "run/report.html", "run/episodes.csv"):
        before = Path(name).read_bytes()
        done = report(capsys, "run", "--html", name)
        assert (done.code, done.says("Choose another name"), Path(name).read_bytes()) == (2, True, before)
    Path("run/report.html").unlink()
    for arguments in (["run/report.html"], ["run"], ["mine.html/below.html"], ["both.svg", "--svg=both.svg"]):
        assert report(capsys, "run", "--html", *arguments).code == 2
    assert [report(capsys, "run", "--html=run/trend.html").code for _ in range(2)] == [0, 0]


def test_a_failed_write_keeps_the_earlier_page(capsys, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    store("run", 5)
    assert report(capsys, "run", "--html=site/trend.html").code == 0
    before = Path("site/trend.html").read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    assert report(capsys, "run", "--metrics", "--html=site/trend.html").says("No space left")
    assert [path.read_bytes() for path in Path("site").iterdir()] == [before]

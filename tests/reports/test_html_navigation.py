"""The address, the links and the filters of report.html, in a browser."""

from dataclasses import replace
from urllib.parse import quote

from playwright.sync_api import expect
from report_pages import choose, listed, puck, pushing, run_of
from summaries import evaluation_of, problem_row, row, solving

from pytest_policyeval.reports.html.links import linked_text
from pytest_policyeval.results.summary import Gate


def address(page):
    return page.evaluate("location.hash")


def test_back_and_reload_keep_the_episode_the_filters_and_the_row(visit):
    page = visit(run_of(pushing()))
    heading = page.locator(".viewer h4")
    choose(page, outcome="failed")
    page.locator(".episode-table").get_by_label("Next page").click()
    rows = listed(page)
    link = page.locator(".episode-table [data-episode='45']")
    link.click()
    assert address(page) == "#Pushing/episode-45?outcome=failed&page=2"
    expect(heading).to_be_focused()

    page.reload()
    expect(heading).to_contain_text("Episode 45 ")
    expect(page.locator("select[name=outcome]")).to_have_value("failed")
    assert listed(page) == rows

    page.go_back()
    assert address(page) == "#Pushing?outcome=failed&page=2"
    expect(link).to_be_focused()
    expect(link).to_be_in_viewport()
    page.go_back()
    expect(page.locator("select[name=outcome]")).to_have_value("")
    assert listed(page) == list(range(15))


def test_an_address_opens_an_episode_whatever_the_evaluation_is_named(visit):
    name = "a/episode-1?b#c 100% é"
    run = run_of(pushing("data"), pushing("scenes"), pushing(name))
    page = visit(run, f"#{quote(name, safe='')}/episode-33?ending=delivered&sort=x")
    article = page.locator("article").last
    expect(article.locator(".viewer h4")).to_contain_text("Episode 33 ")
    expect(article.locator(".viewer h4")).to_be_in_viewport()

    # The filter hides this episode, so it has to go.
    article.get_by_role("button", name="Go to its row").click()
    expect(article.locator("tr.selected a.episode")).to_be_focused()
    assert listed(article) == list(range(30, 45))

    article.locator(".grid canvas").press("ArrowRight")
    expect(page).to_have_url(page.url.replace("episode-33", "episode-34"))
    page.evaluate("location.hash = '#data/episode-50'")
    expect(page.locator(".no-such-episode").first).to_be_in_viewport()


def test_episode_numbers_are_links_that_show_whether_they_play(visit):
    gate = Gate("test_gate", "failed", "It is missing in episodes 5, 10.")
    broken = evaluation_of([problem_row(0), row(1, True)], name="Broken")
    page = visit(run_of(replace(pushing(), gates=[gate]), broken))
    for place in ("header", ".gates", ".groups small", ".shortcuts", ".episode-table"):
        expect(page.locator(f"{place} a[href='#Pushing/episode-5']")).to_have_class("episode plays")
        expect(page.locator(f"{place} a[href='#Pushing/episode-10']")).to_have_class("episode")
    for place in (".notice", ".next"):
        expect(page.locator(f"{place} a[href='#Broken/episode-0']").first).to_have_text("0")
    page.locator("header a.episode").last.click()
    expect(page.locator(".viewer h4").first).to_contain_text("Episode 10 ")


def test_only_the_numbers_of_episodes_that_ran_become_links():
    evaluation = evaluation_of(solving(5, 10))
    html = linked_text(evaluation, "<b> in episode 3, 4 fell. See episodes 1, 2, 99 and 5 more, or episode 1,000.")
    assert html.startswith("&lt;b&gt; in")
    assert [piece[0] for piece in html.split("#Toy/episode-")[1:]] == ["3", "1", "2"]


def test_filters_match_only_their_own_column_and_combine(visit):
    page = visit(run_of(pushing()))
    status = page.locator(".episode-table [role=status]")
    choose(page, ending="delivered")
    expect(status).to_have_text("1 to 15 of 29")
    choose(page, check="missed:left the glass alone", outcome="failed")
    assert listed(page) == [0, 5, 10, 15, 20, 25]
    for recording, episodes in {"recorded": [5, 10], "plays": [5], "none": [0, 15, 20, 25]}.items():
        choose(page, recording=recording)
        assert listed(page) == episodes
    page.get_by_role("searchbox").fill("1015")
    assert listed(page) == [15]
    page.get_by_role("button", name="Clear filters").click()
    expect(status).to_have_text("1 to 15 of 50")


def test_safe_and_unsafe_episodes_are_told_apart(visit):
    page = visit(run_of(puck()), "#Puck-vs-storm?safety=safe&outcome=failed")
    assert listed(page) == list(range(30, 37))
    for safety, episodes in {
        "unsafe": [37, 38, 39],
        "certified-failed": [35, 36, 37],
        "certified-unsafe": [37],
    }.items():
        choose(page, safety=safety)
        assert listed(page) == episodes


def test_10_000_episodes(visit):
    page = visit(run_of(evaluation_of(solving(9_000, 10_000))), "#Toy/episode-9999?outcome=failed")
    page.get_by_role("button", name="Go to its row").click()
    assert listed(page) == list(range(9_990, 10_000))
    assert address(page) == "#Toy/episode-9999?outcome=failed&page=67"


def test_130_evaluations(visit):
    evaluations = [evaluation_of(solving(2, 4), name=f"Task {number}") for number in range(130)]
    page = visit(run_of(*evaluations), "#Task%20129/episode-3")
    last = page.locator("article").last
    expect(last.locator(".viewer h4")).to_be_in_viewport()
    choose(last, outcome="failed")
    assert listed(last) == [2, 3]
    assert address(page) == "#Task%20129/episode-3?outcome=failed"


def test_unpaired_episodes_are_not_counted_as_outcomes_of_both_sides(visit):
    page = visit(run_of(evaluation_of(solving(4, 10), solving(10, 10, start="elsewhere"))))
    expect(page.locator(".legend button")).to_have_text(["✕Failed 6", "Succeeded 4"])
    expect(page.locator(".viewer h4")).not_to_contain_text("both")
    expect(page.locator(".episode-table").get_by_role("button", name="Change")).to_have_count(0)
    expect(page.locator(".episode-table .roles th")).to_have_text(["policy", "baseline"])


def test_a_certified_episode_that_was_unsafe_is_listed_even_if_its_rule_passed(visit):
    # The rule ignores the margins. Episodes 0 and 1 succeed, 1 and 2 are unsafe, and all were certified.
    rows = [row(number, number < 2, metrics={"safe": float(number in (0, 3))}, value=1.0) for number in range(4)]
    page = visit(run_of(evaluation_of(rows)))
    expect(page.locator(".safety li", has_text="Certified, but unsafe").locator("a")).to_have_text(["1", "2"])
    for safety, episodes in {"certified-unsafe": [1, 2], "certified-failed": [2, 3]}.items():
        choose(page, safety=safety)
        assert listed(page) == episodes

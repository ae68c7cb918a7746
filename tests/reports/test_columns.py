from pytest_policyeval.reports.columns import aligned_lines


def test_columns_line_up_on_a_terminal_whatever_the_script():
    rows = [["抓取", "1"], ["e\N{COMBINING ACUTE ACCENT}", "22"], ["push", "333"]]
    assert aligned_lines(rows, gap=2, right_from=1) == [
        "抓取    1",
        "e\N{COMBINING ACUTE ACCENT}      22",
        "push  333",
    ]


def test_control_characters_are_spelled_out_before_the_columns_are_measured():
    assert aligned_lines([["a\nb", "x"], ["[bold]", ""]], gap=1) == ["a\\nb   x", "[bold]"]

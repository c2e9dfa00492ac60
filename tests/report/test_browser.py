"""Tests of HTML reports in Chromium. Every page must load without errors or further requests."""

import polars as pl
import pytest
from report.result_builders import (
    MARKUP_LABELS,
    build_estimate,
    build_estimate_with_infinite_limits,
    build_study,
)

import stateworth as sw

DARK_MODE_TEXT_COLOR = "rgb(230, 234, 238)"


@pytest.fixture
def open_report(browser, tmp_path):
    """Return a function that saves a result as HTML and opens it in a new page."""
    path = tmp_path / "report.html"
    errors = []
    pages = []

    def record_external_request(request):
        if request.url != path.as_uri():
            errors.append(request.url)

    def open_page(result, **page_options):
        result.save(path)
        page = browser.new_page(**page_options)
        pages.append(page)
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", record_external_request)
        page.goto(path.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not errors


def get_first_column(page):
    return page.locator("table").first.locator("tr:visible td:nth-child(1)").all_text_contents()


def test_page_fits_phone_screen_in_dark_mode(open_report, result):
    page = open_report(result, viewport={"width": 360, "height": 700}, color_scheme="dark")
    plot = page.locator("svg").first
    assert page.locator("h1").inner_text() == result.title
    assert plot.is_visible()
    assert get_first_column(page)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert plot.evaluate("svg => getComputedStyle(svg).fill") == DARK_MODE_TEXT_COLOR


def test_page_sections_are_in_order(open_report):
    text = open_report(build_estimate()).inner_text("body")
    expected_fragments = [
        "best state is <b>x</b>",
        "</script> has few episodes",
        "95% intervals",
        "visits",
        "'my log.csv' --seed 7",
        f"stateworth {sw.__version__} with seed 7",
    ]
    indices = [text.index(fragment) for fragment in expected_fragments]
    assert indices == sorted(indices)


def test_page_shows_escaped_labels_without_javascript(open_report):
    page = open_report(build_estimate(), java_script_enabled=False)
    assert get_first_column(page) == MARKUP_LABELS
    assert set(page.locator("svg text").all_text_contents()) >= set(MARKUP_LABELS)
    assert page.locator("b, i").count() == 0


def test_table_sorts_numerically_with_nulls_last(open_report):
    table = pl.DataFrame({"state": ["s10", "s9", "s1", "s2"], "value": [10.0, None, -2.0, 9.0]})
    page = open_report(build_estimate(table=table))
    for heading, expected in [
        ("value", ["s1", "s2", "s10", "s9"]),
        ("value", ["s10", "s2", "s1", "s9"]),
        ("state", ["s1", "s2", "s9", "s10"]),
    ]:
        page.get_by_role("button", name=heading).first.click()
        assert get_first_column(page) == expected


def test_table_sorts_infinite_limits_as_numbers(open_report):
    page = open_report(build_estimate_with_infinite_limits())
    for heading, expected in [
        ("low", ["no_low", "neither", "finite", "no_high"]),
        ("high", ["no_low", "finite", "no_high", "neither"]),
        ("high", ["no_high", "neither", "finite", "no_low"]),
    ]:
        page.get_by_role("button", name=heading).first.click()
        assert get_first_column(page) == expected


def test_table_filter_matches_substrings_ignoring_case(open_report):
    page = open_report(build_estimate())
    for query, expected in [("[RED]", ["[red]"]), ("$", ["$5 and $6", "$\\frac$"]), ("", MARKUP_LABELS)]:
        page.get_by_role("searchbox").fill(query)
        assert get_first_column(page) == expected


def test_slider_selects_checkpoint(open_report):
    page = open_report(build_study())
    assert page.locator("#checkpoints figcaption").all_text_contents() == ["exact", *MARKUP_LABELS]
    for checkpoint_index, expected_episodes, expected_estimate in [("2", "1,000", 1.6), ("0", "10", 11.5)]:
        page.get_by_role("slider").fill(checkpoint_index)
        assert page.locator("#checkpoints output").inner_text() == f"after {expected_episodes} episodes"
        exact_value, estimate, *_ = page.locator(".grid span:first-child").all_text_contents()
        assert float(exact_value) == 1.5
        assert float(estimate) == expected_estimate


def test_notebook_view_has_no_style_or_script(browser):
    page = browser.new_page()
    page.set_content(build_estimate()._repr_html_())
    assert page.locator("style, script, link, b").count() == 0
    assert get_first_column(page) == MARKUP_LABELS
    assert page.locator("img").evaluate("image => image.naturalWidth") > 0

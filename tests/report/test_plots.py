import dataclasses
from xml.etree import ElementTree

import matplotlib
import numpy as np
import polars as pl
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from matplotlib.text import Text
from report.result_builders import (
    GRID_LAYOUT,
    MARKUP_LABELS,
    build_estimate,
    build_policy,
    build_solution,
    build_study,
    build_sweep_study,
    build_two_column_estimate,
)

import stateworth as sw
from stateworth.report.html import render_page


def plot_on_new_axes(result):
    return result.plot(Figure().add_subplot())


def get_texts(text_artists):
    return [artist.get_text() for artist in text_artists]


def fill_float_columns(table, value):
    float_columns = table.select(pl.col(pl.Float64)).columns
    return table.with_columns(pl.lit(value, pl.Float64).alias(name) for name in float_columns)


def test_plot_draws_on_given_axes_without_changing_global_state(result):
    expected_settings = matplotlib.rcParams.copy()
    expected_figure_numbers = pyplot.get_fignums()
    ax = Figure().add_subplot()
    assert result.plot(ax) is ax
    assert ax.has_data() and ax.get_title() and ax.get_xlabel() and ax.get_ylabel()
    assert matplotlib.rcParams.copy() == expected_settings
    assert pyplot.get_fignums() == expected_figure_numbers


def test_plot_without_axes_creates_pyplot_figure():
    figure = build_solution().plot().figure
    assert pyplot.fignum_exists(figure.number)
    pyplot.close(figure)


def test_plot_rejects_figure_as_axes():
    with pytest.raises(sw.InputError, match="Axes"):
        build_solution().plot(Figure())


@pytest.mark.parametrize("build_result", [build_estimate, build_two_column_estimate, build_study])
def test_plot_draws_labels_verbatim(build_result, tmp_path):
    build_result().save(tmp_path / "plot.svg")
    texts = {node.text for node in ElementTree.parse(tmp_path / "plot.svg").findall(".//{*}text")}
    assert texts >= set(MARKUP_LABELS)


def test_grid_plot_puts_values_and_arrows_on_cells():
    ax = plot_on_new_axes(build_solution())
    np.testing.assert_array_equal(ax.images[-1].get_array().filled(0), [[1.5, 4.25, 0], [-2, 0, 9]])
    [arrows] = ax.collections
    assert np.column_stack([arrows.X, arrows.Y]).round().tolist() == [[0, 0], [1, 0], [0, 1], [2, 1]]
    assert np.sign([arrows.U, arrows.V]).T.tolist() == [[1, 0], [1, 0], [0, -1], [0, -1]]


def test_draw_grid_applies_color_limits():
    image = sw.draw_grid(Figure().add_subplot(), GRID_LAYOUT, {0: 1.0, 5: None}, limits=(-3, 7))
    assert image.get_clim() == (-3, 7)
    assert image.get_array().count() == 1


def test_heat_map_sorts_numeric_labels_numerically():
    estimate = build_estimate({"bases": ["b", "b", "a"], "outs": ["10", "2", "10"]})
    value_b10, value_b2, value_a10 = estimate.table["value"]
    ax = plot_on_new_axes(estimate)
    assert get_texts(ax.get_xticklabels()) == ["2", "10"]
    assert get_texts(ax.get_yticklabels()) == ["a", "b"]
    assert ax.images[0].get_array().tolist() == [[None, value_a10], [value_b2, value_b10]]


def test_dot_plot_draws_intervals_and_marks_nulls():
    table = pl.DataFrame({"state": ["a", "b"], "value": [2.0, None], "low": [1.0, None], "high": [5.0, None]})
    ax = plot_on_new_axes(build_estimate(table=table))
    assert ax.collections[0].get_segments()[0].tolist() == [[1, 0], [5, 0]]
    [text] = ax.texts
    _, row = text.get_position()
    assert (text.get_text(), row) == ("undetermined", 1)


def test_state_column_named_td_error_is_plotted_as_label():
    ax = plot_on_new_axes(build_estimate({"td_error": ["a", "b"]}))
    assert get_texts(ax.get_yticklabels()) == ["a", "b"]


def test_policy_without_values_plots_action_counts():
    table = pl.DataFrame({"state": [1, 2, 3], "action": ["go", "stay", "go"]})
    ax = plot_on_new_axes(dataclasses.replace(build_policy(), table=table))
    assert ax.lines[0].get_xdata().tolist() == [2, 1]


def test_study_plot_shows_curves_bands_and_lower_bound():
    ax = plot_on_new_axes(build_study(["mc", "td"], checkpoints=(4, 100)))
    assert [line.get_ydata().tolist() for line in ax.lines] == [[25, 1], [50, 2], [0.25, 0.05]]
    assert len(ax.collections) == 2
    assert get_texts(ax.get_legend().texts) == ["mc", "td", "lower bound"]


def test_study_plot_with_one_checkpoint_has_row_per_method():
    ax = plot_on_new_axes(build_study(["mc", "td"], checkpoints=[50]))
    assert ax.lines[0].get_xydata().tolist() == [[2, 0], [4, 1]]


def test_study_plot_excludes_diverging_method_from_axis_limits():
    methods = ["a", "b", "c"]
    curves = build_study(methods).curves.with_columns(rms=pl.when(method="c").then(1e40).otherwise("rms"))
    ax = plot_on_new_axes(build_study(methods, curves=curves))
    _, top = ax.get_ylim()
    assert top < 1000
    assert ax.get_legend().texts[2].get_text() == "c (off the scale)"


def test_study_plot_labels_only_best_methods():
    methods = [f"m{index}" for index in range(100)]
    ax = plot_on_new_axes(build_study(methods))
    assert get_texts(ax.get_legend().texts) == [*methods[:12], "88 others", "lower bound"]


def test_sweep_plot_shows_score_against_step_size():
    ax = plot_on_new_axes(build_sweep_study())
    assert ax.get_xlabel() == "step"
    assert ax.lines[1].get_xydata().tolist() == [[0.1, 0.3], [0.2, 0.35], [0.4, 0.7]]
    assert ax.lines[-1].get_xydata().tolist() == [[0.1, 0.3]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [None, 0.0, 1e300, float("inf")])
def test_report_renders_degenerate_values(value):
    estimate = build_estimate({"state": list(range(50))})
    study = build_study(["mc"])
    for result in (
        build_estimate(table=fill_float_columns(estimate.table, value)),
        build_solution(table=fill_float_columns(build_solution().table, value)),
        build_study(
            ["mc"],
            curves=fill_float_columns(study.curves, value),
            build_state_table=lambda: fill_float_columns(study.by_state, value),
        ),
    ):
        page = render_page(result.build_report_spec())
        assert "<svg" in page
        assert "nan" not in page + repr(result)


def test_long_tick_labels_fit_in_figure_without_overlap():
    ax = build_estimate({"state": [f"{'a long label ' * 30}{index}" for index in range(40)]}).plot()
    ax.figure.draw_without_rendering()
    boxes = [Text.get_window_extent(label) for label in ax.get_yticklabels()]
    assert len(set(get_texts(ax.get_yticklabels()))) == 40
    assert all(box.x0 >= 0 and box.count_overlaps(boxes) == 1 for box in boxes)
    pyplot.close(ax.figure)


def test_truncated_tick_labels_keep_differing_part():
    page_names = ["cart", "checkout", "home"]
    urls = [f"https://shop.example.com/{name}?utm_source=newsletter" for name in page_names]
    ax = sw.estimate({"episode": [1, 1, 1], "state": urls, "reward": [0, 0, 1]}).plot()
    actual = " ".join(get_texts(ax.get_yticklabels()))
    assert all(f"/{name}?" in actual for name in page_names)
    pyplot.close(ax.figure)


def test_small_grid_shows_state_numbers_except_on_walls():
    ax = Figure().add_subplot()
    sw.draw_grid(ax, GRID_LAYOUT, {})
    numbers = {text.get_text(): np.round(text.get_position()).tolist() for text in ax.texts}
    assert numbers.keys() - {"S", "G"} == {"0", "1", "2", "3", "5"}
    assert numbers["5"] == [2, 1]


def test_grid_shows_arrow_for_every_optimal_action():
    actions = pl.DataFrame({"state": [0, 0, 0, 0, 1, 1], "action": [*GRID_LAYOUT.moves, "up", "left"]})
    solution = build_solution(build_optimal_action_table=lambda: actions)
    [arrows] = plot_on_new_axes(solution).collections
    assert arrows.X.round().tolist() == [0, 0, 0, 0, 1, 1]
    assert "1.50 ↑→↓←" in repr(solution)
    assert "4.25 ↑←" in repr(solution)


def test_dot_plot_sorts_ranges_by_value():
    estimate = build_estimate({"state": ["10-20", "2-5", "30+", "<2"]})
    ax = plot_on_new_axes(estimate)
    assert get_texts(ax.get_yticklabels()) == ["<2", "2-5", "10-20", "30+"]
    assert ax.lines[0].get_xdata().tolist() == estimate.table["value"].gather([3, 1, 0, 2]).to_list()


def test_pdf_is_reproducible(tmp_path, monkeypatch):
    contents = []
    for timestamp in ("0", "1000000"):
        monkeypatch.setenv("SOURCE_DATE_EPOCH", timestamp)  # Matplotlib reads it as the current time.
        build_estimate().save(tmp_path / "plot.pdf")
        contents.append((tmp_path / "plot.pdf").read_bytes())
    assert contents[0].startswith(b"%PDF")
    assert contents[0] == contents[1]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [(["plain", "a:step=b"], ["plain", "a:step=b"]), ([None, None], ["update_value", "update_value (2)"])],
)
def test_sweep_plot_has_line_for_each_custom_rule(labels, expected):
    def update_value(V, S, R, S_next, discount, alpha):
        V[S] += alpha * (R + discount * V[S_next] - V[S])

    methods = [sw.PredictionRule(update_value, step=[0.1, 0.2], label=label) for label in labels]
    ax = plot_on_new_axes(sw.compare("random-walk", methods, runs=2, episodes=2))
    assert get_texts(ax.get_legend().texts)[:2] == expected
    assert [line.get_xdata().tolist() for line in ax.lines[:2]] == [[0.1, 0.2]] * 2


def test_report_lists_each_paired_difference_once():
    study = sw.compare("random-walk", ["mc", "td", "td:step=0.1"], runs=2, at=[1, 2])
    [section] = study.build_report_spec().build_detail_sections(100)
    pairs = [("mc", "td"), ("mc", "td:step=0.1"), ("td", "td:step=0.1")]
    assert sorted(section.table.select("method", "against").rows()) == sorted(pairs * 2)

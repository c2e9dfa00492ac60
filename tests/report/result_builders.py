"""Results that are constructed directly, so that each test knows exactly what a report should show."""

import numpy as np
import polars as pl

import stateworth as sw
from stateworth.grid_layout import GridLayout

# Labels that HTML, mathtext, Rich, a spreadsheet or a Matplotlib legend could misinterpret.
MARKUP_LABELS = ["<b>x</b>", "</script>", "$5 and $6", "[red]", "=1+1", "_x", "日本", "$\\frac$", "<!--"]
GRID_LAYOUT = GridLayout(("S.G", ".#."), {"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1)})
NONTERMINAL_STATES = [0, 1, 3, 5]
EXACT_VALUES = [1.5, 4.25, -2.0, 9.0]
OVERALL = pl.DataFrame({"value": [1.5]})


def add_interval(table, half_width=0.25, column="value", prefix=""):
    return table.with_columns(
        (pl.col(column) - half_width).alias(f"{prefix}low"),
        (pl.col(column) + half_width).alias(f"{prefix}high"),
    )


def build_estimate(labels=None, **overrides):
    """Return an estimate of the states in `labels`, a mapping of columns. Row i has i visits."""
    states = pl.DataFrame(labels or {"state": MARKUP_LABELS})
    values = np.random.default_rng(0).permutation(states.height) * 2.5 - 3
    defaults = {
        "title": "Values of <i>log</i>",
        "table": add_interval(states.with_columns(value=values)).with_columns(
            visits=np.arange(states.height)
        ),
        "overall": add_interval(OVERALL),
        "state_columns": tuple(states.columns),
        "summary": ("The best state is <b>x</b>.",),
        "findings": (sw.Finding("thin", "</script> has few episodes.", "Log more."),),
        "arguments": {"log": "my log.csv", "seed": 7},
    }
    return sw.Estimate(command="estimate", **defaults | overrides)


def build_estimate_with_infinite_limits():
    rows = [
        ("no_high", 69.1234, 64.321, np.inf),
        ("finite", 40.1234, 35.0, 45.0),
        ("no_low", 20.1234, -np.inf, 20.321),
        ("neither", 50.1234, -np.inf, np.inf),
    ]
    table = pl.DataFrame(rows, ["state", "value", "low", "high"], orient="row")
    return build_estimate(table=table, overall=table.head(1).drop("state"))


def build_two_column_estimate():
    bases = [label for label in MARKUP_LABELS for _ in range(3)]
    return build_estimate({"bases": bases, "outs": ["10", "2", "1"] * len(MARKUP_LABELS)})


def build_solution(**overrides):
    actions = ["right", "right", "up", "up"]
    defaults = {
        "table": pl.DataFrame({"state": NONTERMINAL_STATES, "value": EXACT_VALUES}),
        "policy": pl.DataFrame({"state": NONTERMINAL_STATES, "action": actions, "probability": 1.0}),
        "layout": GRID_LAYOUT,
    }
    return sw.Solution(command="solve", title="Exact", overall=OVERALL, error_bound=0, **defaults | overrides)


def build_study(methods=tuple(MARKUP_LABELS), checkpoints=(10, 100, 1000), **overrides):
    """Return a study in which method i overestimates every state by (i + 1) * 100 / episodes."""
    rows = [
        (method, episode_count, (method_index + 1) * 100 / episode_count)
        for method_index, method in enumerate(methods)
        for episode_count in checkpoints
    ]
    errors = pl.DataFrame(rows, ["method", "episodes", "rms"], orient="row")
    by_state = (
        errors.join(pl.DataFrame({"state": NONTERMINAL_STATES, "exact": EXACT_VALUES}), how="cross")
        .with_columns(mean=pl.col("exact") + pl.col("rms"))
        .drop("rms")
    )
    curves = add_interval(errors, 0.01, "rms", "rms_").with_columns(floor=0.5 / pl.col("episodes").sqrt())
    defaults = {
        "table": curves,
        "curves": curves,
        "build_state_table": lambda: by_state,
        "layout": GRID_LAYOUT,
    }
    return sw.Study(
        command="compare",
        title="Study",
        budget="episodes",
        measure="rms",
        differences=pl.DataFrame(),
        **defaults | overrides,
    )


def build_sweep_study():
    settings = [(n, step) for n in (1, 4) for step in (0.1, 0.2, 0.4)]
    methods = [f"td:step={step},n={n}" for n, step in settings]
    scores = pl.DataFrame(
        {
            "sweep": "td:step=0.1|0.2|0.4,n=1|4",
            "method": methods,
            "step": [step for _, step in settings],
            "n": [n for n, _ in settings],
            "score": [0.5, 0.4, 0.6, 0.3, 0.35, 0.7],
        }
    )
    sweep = add_interval(scores, 0.02, "score").with_columns(best=pl.col("score") == 0.3)
    return build_study(methods, sweep=sweep)


def build_simulation():
    steps = pl.DataFrame(
        {"episode": [0, 0, 1], "step": [0, 1, 0], "state": [0, 1, 5], "reward": [-1.0, 10.0, 3.0]}
    )
    return sw.Simulation(
        command="simulate",
        title="Log",
        generate_batches=lambda: iter(steps.partition_by("episode")),
        layout=GRID_LAYOUT,
    )


def build_policy():
    values = np.arange(len(MARKUP_LABELS)) / 3
    table = pl.DataFrame({"state": MARKUP_LABELS, "action": MARKUP_LABELS[::-1], "value": values})
    return sw.Policy(command="train", title="Policy", table=table, overall=OVERALL)


def build_improvement():
    return sw.Improvement(
        command="improve",
        title="Improved policy",
        table=pl.DataFrame({"state": MARKUP_LABELS, "action": "go", "probability": 1.0}),
        overall=add_interval(pl.DataFrame({"policy": ["logged", "improved"], "value": [1.0, 2.0]})),
        changes=pl.DataFrame({"state": MARKUP_LABELS, "logged": "stay", "action": "go", "gain": 0.1}),
        state_columns=("state",),
    )


RESULT_BUILDERS = [
    build_estimate,
    build_estimate_with_infinite_limits,
    build_two_column_estimate,
    build_solution,
    build_study,
    build_sweep_study,
    build_simulation,
    build_policy,
    build_improvement,
]

"""`compare`: reproducibility, the definitions of its statistics, its summary and its input checks."""

import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import polars as pl
import pytest
from reference.rules import Step, run_n_step_td
from scipy import stats

import stateworth as sw
from stateworth import limits
from stateworth.engine import rollout

GRID = "slippery-grid"


def get_finding_kinds(result):
    return [finding.kind for finding in result.findings]


def sample_run_transitions(problem, run_index, episode_count):
    """Return the transitions that run `run_index` of a study with seed 0 learns from."""
    chain = rollout.build_policy_chain(problem)
    sampler = rollout.RolloutSampler(chain, seed=0, runs=range(run_index, run_index + 1))
    blocks = sampler.sample_blocks(episode_count, "episodes")
    return np.concatenate(
        [chain.transitions[block.transition_index[0, : block.step_count[0]]] for block in blocks]
    )


@pytest.mark.parametrize(
    ("problem", "method", "other_method"), [(GRID, "td", "mc"), ("cliff", "sarsa", "q-learning")]
)
def test_compare_depends_only_on_seed(problem, method, other_method, monkeypatch):
    run_study = partial(
        sw.compare,
        problem,
        methods=[method],
        runs=70,
        episodes=20_000,
        at=[30, 20_000],
        keep_runs=True,
        workers=1,
    )
    expected = run_study()
    # Advance the global generators, which a study must not use.
    random.random()
    np.random.random()
    assert run_study(workers=2).table.equals(expected.table)
    assert run_study(methods=[other_method, method]).table.filter(method=method).equals(expected.table)
    assert not run_study(seed=1).table.equals(expected.table)
    with ThreadPoolExecutor(3) as executor:
        assert run_study(executor=executor).table.equals(expected.table)
    monkeypatch.setattr(rollout, "_BLOCK_SIZE", 256)
    assert run_study(runs=3).runs.equals(expected.runs.filter(pl.col("run") < 3))


def test_sweep_setting_matches_single_method():
    sweep_table = sw.compare(GRID, "td:step=0.1|n^-0.6|1/n,n=1|3", runs=20, episodes=200).table
    for label in sweep_table["method"].unique():
        expected = sw.compare(GRID, label, runs=20, episodes=200).table
        assert sweep_table.filter(method=label).equals(expected)


def test_prediction_statistics_match_definitions():
    run_count = 12
    episode_count = 8
    alpha = 0.3
    problem = sw.problem(GRID)
    study = sw.compare(problem, f"td:step={alpha}", runs=run_count, at=[episode_count], by_state=True)

    V = np.zeros((run_count, len(problem.states)))
    is_visited = np.zeros(V.shape, bool)
    for run_index in range(run_count):
        transitions = sample_run_transitions(problem, run_index, episode_count)
        assert transitions["ended"].sum() == episode_count
        # TD(0) gives the same result if each step is a separate, truncated episode.
        episodes = [
            [Step(*step)] for step in transitions[["state", "reward", "next_state", "ended"]].tolist()
        ]
        run_n_step_td(episodes, V[run_index], problem.gamma, lambda visit_count: alpha, 1)
        is_visited[run_index, transitions["state"]] = True
    solution = sw.solve(problem).table
    V = V[:, solution["state"]]
    is_visited = is_visited[:, solution["state"]]

    errors = V - solution["value"].to_numpy()
    rms = np.sqrt((errors**2).mean(axis=1))
    variance = V.var(axis=0, ddof=1).mean()
    rms_low, rms_high = stats.t.interval(0.95, run_count - 1, rms.mean(), stats.sem(rms))
    expected_curve = {
        "rms": rms.mean(),
        "rms_low": rms_low,
        "rms_high": rms_high,
        "bias": np.sqrt((errors.mean(axis=0) ** 2).mean() - variance / run_count),
        "sd": np.sqrt(variance),
    }
    assert study.curves.columns == ["method", "episodes", *expected_curve, "floor"]
    assert study.curves.select(*expected_curve).row(0, named=True) == pytest.approx(expected_curve)

    expected_by_state = {
        "exact": solution["value"].to_numpy(),
        "mean": V.mean(axis=0),
        "sd": V.std(axis=0, ddof=1),
        "p10": np.percentile(V, 10, axis=0),
        "p90": np.percentile(V, 90, axis=0),
        "unvisited": 1 - is_visited.mean(axis=0),
    }
    assert study.table.columns == ["method", "episodes", "state", *expected_by_state, "floor", "td_gain"]
    for name, expected in expected_by_state.items():
        assert study.table[name].to_numpy() == pytest.approx(expected)


def test_single_run_has_null_variance_statistics():
    row = sw.compare(GRID, "td", runs=1, at=[5]).table.row(0, named=True)
    assert row["rms"] > 0
    assert [row[name] for name in ("rms_low", "rms_high", "bias", "sd")] == [None] * 4


def test_td_learns_continuing_task():
    rms = sw.compare("gridworld", "td", runs=8, steps=300_000).table["rms"]
    assert rms[-1] < 0.1 < rms[0]


def test_differences_match_paired_t_interval():
    study = sw.compare(GRID, ["td:step=0.1", "td:step=0.11"], runs=50, at=[500], keep_runs=True)
    first, second = (runs["rms"] for runs in study.runs.partition_by("method"))
    interval = stats.ttest_rel(first, second).confidence_interval()
    expected = ((first - second).mean(), interval.low, interval.high)
    actual = study.differences.select("difference", "low", "high").row(0)
    assert actual == pytest.approx(expected)


def test_summary_gives_final_ranking_before_earlier_ones():
    actual = sw.compare(GRID, ["mc", "td"], runs=1000, at=[100, 200, 6000]).summary
    expected = (
        "mc has the lowest mean RMS error at 6,000 episodes. It overtakes td between 200 and 6,000 episodes.",
        "td has the lowest mean RMS error from 100 to 200 episodes.",
    )
    assert actual == expected


def test_ranking_controls_false_positive_rate():
    """The random walk is symmetric about 1/2, so the two methods have the same expected error."""
    methods = ["td:step=0.1,initial=0.2", "td:step=0.1,initial=0.8"]
    seed_count = 400
    summaries = [
        sw.compare("random-walk", methods, runs=50, episodes=100, seed=seed).summary
        for seed in range(seed_count)
    ]
    false_positive_count = sum("has the lowest" in " ".join(summary) for summary in summaries)
    assert false_positive_count <= 0.07 * seed_count


def test_ranking_ignores_rounding_error():
    (ranking,) = sw.compare("random-walk", ["td", "td:lambda=1e-13"]).summary
    assert "no significant difference" in ranking


def test_best_sweep_setting_is_scored_on_independent_runs():
    study = sw.compare(GRID, ["mc", "td:step=0.9|0.03|0.3"], runs=20, at=[1000])
    (best,) = study.sweep.filter("best").to_dicts()
    next_scores = sw.compare(GRID, best["method"], runs=40, at=[1000], keep_runs=True).runs["rms"][20:]
    assert best["step"] == 0.03
    assert best["fresh"] == pytest.approx(next_scores.mean())
    assert "independent runs" in study.summary[0]


@pytest.mark.parametrize("exact", [False, True])
def test_sweep_scores_by_mean_over_checkpoints(exact):
    run_study = partial(sw.compare, "random-walk", "td:step=0.02|0.2", at=[5, 10, 20, 1000], exact=exact)
    study = run_study(sweep_score="mean", keep_runs=not exact)
    assert run_study().sweep["best"].to_list() == [True, False]
    assert study.sweep["best"].to_list() == [False, True]
    expected = study.curves["rms"].to_numpy().reshape(2, -1).mean(axis=1)
    assert study.sweep["score"].to_numpy() == pytest.approx(expected)
    if not exact:
        run_means = study.runs["rms"].to_numpy().reshape(2, 4, -1)[1].mean(axis=0)
        expected_interval = stats.ttest_1samp(run_means, 0).confidence_interval()
        assert study.sweep["low", "high"].row(1) == pytest.approx(expected_interval)


def test_sweep_reports_findings_of_independent_runs():
    run_study = partial(
        sw.compare,
        "random-walk",
        "sarsa:step=0.1|0.2",
        steps=6,
        at=[6],
    )
    has_score = [run_study(runs=range(run, run + 1)).sweep["score"].count() == 2 for run in range(12)]
    run = next(run for run in range(11) if has_score[run] and not has_score[run + 1])
    study = run_study(runs=range(run, run + 1))
    assert study.sweep["fresh"].count() == 0
    (finding,) = [finding for finding in study.findings if finding.kind == "no-episode"]
    assert "independent runs" in finding.message


def test_diverged_prediction_has_null_score_and_finding():
    study = sw.compare("random-walk:states=19", ["td:step=1,lambda=1", "td"], runs=5, at=[2000])
    assert study.table["rms"].is_null().to_list() == [True, False]
    assert get_finding_kinds(study) == ["diverged"]
    assert study.summary[0].startswith("td has the lowest")


def test_divergence_threshold_scales_with_problem():
    study = sw.compare("random-walk:states=19", "td:step=1,lambda=1", runs=200, at=[10])
    assert study.curves["rms"].item() is None
    assert "diverged" in get_finding_kinds(study)


def test_control_diverging_within_episode_has_null_return_and_finding():
    study = sw.compare("cliff", "sarsa:lambda=1,step=1", runs=3, episodes=100)
    assert study.findings[0].kind == "diverged"
    assert study.table["return"][-1] is None


def test_nonterminating_greedy_policy_is_counted_and_makes_mean_null():
    study = sw.compare("cliff", "q-learning:step=0.5", runs=100, at=[20, 500])
    early, late = study.table.to_dicts()
    assert 0 < early["never_ends"] < 100
    assert early["greedy_value"] is None
    assert (late["never_ends"], late["greedy_value"]) == (0, -13)
    assert "never-ends" in get_finding_kinds(sw.compare("cliff", "q-learning:step=0.5", runs=10, at=20))


def test_mc_control_escapes_cycles():
    assert sw.compare("cliff", "mc-control", runs=8, at=[100, 200]).table["return"].is_finite().all()


@pytest.mark.parametrize(
    ("problem", "methods", "options", "expected_message"),
    [
        (GRID, "td", {"gamma": 1.5}, "gamma"),
        (GRID, "td", {"runs": 0}, "runs"),
        (GRID, "td", {"seed": -1}, "seed"),
        (GRID, "td", {"episodes": 10, "steps": 10}, "not both"),
        (GRID, "td", {"episodes": 10, "at": "5,20"}, "checkpoint"),
        (GRID, "td", {"at": range(1, 10**9)}, "10,000"),
        (GRID, "td", {"runs": 10**8, "steps": 10**9}, "at most"),
        (GRID, "td", {"by_action": True}, "no action values"),
        (GRID, "td", {"sweep_score": "mean"}, "requires a sweep"),
        (GRID, [], {}, "no method"),
        (GRID, "auto", {}, "for logs"),
        (GRID, ["td", "sarsa"], {}, "two studies"),
        (GRID, "sarsa", {"policy": "uniform"}, "no policy"),
        (GRID, "td:n=2,step=0.1", {"exact": True}, "td:n=2"),
        ("gridworld", "td", {"episodes": 5}, "gridworld.*budget of `steps`"),
        ("gridworld", "mc", {"steps": 5}, "Monte Carlo"),
        ("gridworld", "sarsa", {"episodes": 5}, "gridworld.*budget of `steps`"),
    ],
)
def test_compare_rejects_invalid_arguments(problem, methods, options, expected_message):
    with pytest.raises(sw.InputError, match=expected_message):
        sw.compare(problem, methods, **options)


def test_compare_rejects_episode_beyond_step_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_EPISODE_STEPS", 10_000)
    rewarded_self_loop = pl.DataFrame(
        {
            "state": "s",
            "action": ["stay", "go"],
            "next_state": ["s", "end"],
            "probability": 1.0,
            "reward": [1.0, 0],
        }
    )
    cases = [(rewarded_self_loop, "q-learning:epsilon=0"), ("random-walk:states=20001", "td")]
    for problem, method in cases:
        with pytest.raises(sw.InputError, match="not terminated within the limit of 10,000 steps"):
            sw.compare(problem, method, runs=8, episodes=50)


@pytest.mark.parametrize(
    ("problem", "methods"),
    [("gym:Blackjack-v1", ["mc", "td:step=0.1|0.2"]), ("random-walk:states=1001", "sarsa:step=0.1|0.2")],
)
def test_study_without_scores_saves_report(problem, methods, tmp_path):
    study = sw.compare(problem, methods, runs=2, steps=300)
    assert study.table[study.measure].is_null().all()
    path = tmp_path / "study.html"
    study.save(path)
    first_clause, *_ = study.findings[0].message.split(",")
    assert first_clause in path.read_text(encoding="utf-8")


@pytest.mark.parametrize("method", ["td", "sarsa"])
def test_study_with_executor_can_be_pickled(method):
    with ThreadPoolExecutor(2) as executor:
        expected = sw.compare(GRID, method, runs=2, episodes=5, executor=executor)
    actual = pickle.loads(pickle.dumps(expected))
    assert actual.by_state.equals(expected.by_state)

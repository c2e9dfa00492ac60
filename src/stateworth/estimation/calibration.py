"""The empirical constants that determine values, intervals and findings.

Each comment gives the constant's derivation or the benchmark that set it. "Heuristic" marks a constant that
has neither. Names in quotes are problems of `benchmarks/coverage.py` on which to measure a change. That
benchmark also reports the coverage, so its figures are not an out-of-sample check of these constants.

The constants are specific to tabular estimators. Disabling one makes a test in
`tests/estimation` fail, except for the sketch sizes, `MAX_UNSPLIT_EPISODE_STEPS`,
`DIFFERENCE_VARIANCE_FLOOR_FACTOR`, `MIN_TREND_EXTRAPOLATED_WEIGHT`, `TAIL_SHAPE_QUANTILE` and
`MAX_FITTED_MAXIMUM_RATIO`.
"""

# Undetermined values (bellman_system.py)

# A value is null if imputed values have at least this weight in it. Heuristic.
MAX_IMPUTED_WEIGHT = 0.25

# Sampling units (residuals.py)

# A variance needs about this many independent units. A group with fewer episodes is split into blocks of
# steps, and so is an episode with more than 1 / MIN_UNIT_COUNT of its group's steps. Heuristic: "never-ends".
MIN_UNIT_COUNT = 10

# A group with too few episodes is split into at most about this many blocks. With 500 independent blocks, a
# standard error has a relative error of 1 / sqrt(2 * 500), or 3%.
TARGET_BLOCK_COUNT = 500

# In a group with enough episodes, an episode of at most this many steps is never split. Heuristic.
MAX_UNSPLIT_EPISODE_STEPS = 1000

# The minimum length of a block, in effective horizons of 1 / (1 - gamma) steps. A reward 10 horizons later
# has a discount below exp(-10), so only a small part of a block is correlated with the next block.
MIN_BLOCK_HORIZONS = 10

# Size of the CountSketch of the residuals (residuals.py). With k columns, the sketched part of a standard
# error has a relative error of about 1 / sqrt(2 k). These constants trade that error against time and memory.
# A *budget* is an upper limit on the number of matrix cells or of arithmetic operations.

SKETCH_CELL_BUDGET = 2**20  # Nodes times columns: 8 MiB.
MAX_SKETCH_COLUMN_COUNT = 2**13  # A relative error of 0.8%.
PREFERRED_MIN_SKETCH_COLUMN_COUNT = 16  # A relative error of 18%. It applies within the extended budget.
EXTENDED_SKETCH_CELL_BUDGET = 2**23  # 64 MiB, which holds 16 columns for half a million nodes.
MIN_SKETCH_COLUMN_COUNT = 8  # A relative error of 25%.

# With a horizon, the limit on steps times transitions times columns (horizon.py). Heuristic.
HORIZON_OPERATION_BUDGET = 2**30

# Variance prior (variance_prior.py)

# The weight of the group's pooled variance in the variance of each state, in episodes. It is the 3 of the
# rule of three: after no event in n trials, the 95% upper bound of the probability is
# -ln(0.05) / n, or about 3 / n.
PRIOR_EPISODE_COUNT = 3.0

# The effective episode count at which `PRIOR_EPISODE_COUNT` is halved, for a state with a nonzero variance.
# Heuristic: without the decay, a high-variance state widens the intervals of all the others.
PRIOR_DECAY_EPISODE_COUNT = 100

# The number of pseudo-events that the rare-event prior adds to each state. Heuristic: "rare", "very-rare" and
# "rare-300".
RARE_EVENT_PRIOR_COUNT = 0.15

# The rare-event prior is divided by (1 + overdispersion) to this power, so that it vanishes if the events are
# concentrated in a few states. Heuristic: "rare-at-end".
RARE_EVENT_OVERDISPERSION_EXPONENT = 3

# Truncation (variance.py, shrinkage.py)

# A state is *mostly truncated* if the episodes truncated on reaching it outnumber both this multiple of its
# visits and MOSTLY_TRUNCATED_COUNT. Both are heuristic.
MOSTLY_TRUNCATED_RATIO = 2
MOSTLY_TRUNCATED_COUNT = 10

# The bias of Monte Carlo, divided by its difference from batch TD and by the bootstrapped fraction of the
# returns. This is the largest ratio measured by `benchmarks/coverage.py` with truncation. It is not a bound.
TRUNCATION_BIAS_FACTOR = 6.0

# The variance of `auto` is multiplied by 1 + the bootstrapped fraction of the returns, which is capped at
# this. Heuristic: the benchmark truncates this fraction of the episodes.
MAX_TRUNCATION_VARIANCE_INFLATION = 0.2

# Extrapolation (extrapolation.py, drift_test.py)

# A group extrapolates if steps beyond its longest episodes have at least this weight in its returns.
# Heuristic.
MIN_EXTRAPOLATED_WEIGHT = 0.05

# The false-positive rate of the drift test in each group. It is the same as that of the Markov test.
DRIFT_TEST_SIZE = 0.01

# A trend that the drift test does not reject widens the interval if the extrapolated steps have at least this
# weight, and the slope is at least this many standard errors from 0. Heuristic: "hidden-type-short-log",
# "mild-hidden-type" and "constant-churn" in `benchmarks/coverage_scenarios.py`.
MIN_TREND_EXTRAPOLATED_WEIGHT = 0.5
MIN_TREND_Z = 1.0

# Heavy tails (heavy_tails.py)

# The number of rewards that are kept from each tail. Hill's estimator uses half of them, so its relative
# standard error is 1 / sqrt(16), or 25%.
EXTREME_REWARD_COUNT = 32

# The cap on the Pareto shape, whose tail factor is infinite at 1. Above 0.7, the error of a sample mean
# decreases too slowly to be estimated (Vehtari et al., 2024, "Pareto smoothed importance sampling").
MAX_TAIL_SHAPE = 0.7

# The shape is taken at its one-sided 95% upper limit, because samples that miss the tail underestimate it.
TAIL_SHAPE_QUANTILE = 1.645

# The cap on the fitted maximum divided by the observed maximum, which is very noisy in a small sample.
# Heuristic: "heavy-tails", and the revenue scenarios of `benchmarks/coverage_scenarios.py`.
MAX_FITTED_MAXIMUM_RATIO = 1.5

# Markov test (markov_test.py)

# The variance of Monte Carlo minus batch TD is at least this multiple of the Monte Carlo variance divided by
# its degrees of freedom, because in a small sample the estimators can be perfectly correlated by chance.
# Heuristic.
DIFFERENCE_VARIANCE_FLOOR_FACTOR = 2

# One of n differences is significant if z^2 > c^2 = 2 ln(n) + this offset. The Bonferroni bound on the
# false-positive rate is n * 2 pdf(c) / c = 0.04 / c, which is about 1%.
OUTLIER_THRESHOLD_OFFSET = 6.0

# The offset for the one-sided test of the mean z^2 in each of n groups. The bound is n pdf(c) / c = 0.04 / c.
MEAN_THRESHOLD_OFFSET = 4.7

# A group's mean z^2 is tested only if it exceeds this. Its expected value is 1 if the state is Markov, and in
# a group with many states, a negligible excess over 1 would be significant. Heuristic.
MIN_MEAN_Z_SQUARED = 1.5

# A group that fails the test reports the states that differ by more than 2 standard errors.
MIN_REPORTED_Z_SQUARED = 4

# Findings (findings.py)

# A state in fewer episodes has a low sample size. This is the usual rule of thumb for a normal approximation.
MIN_EPISODE_COUNT = 30

# A state with this many visits has a sufficient sample size even in a few long episodes. Heuristic.
MIN_VISIT_COUNT = MIN_EPISODE_COUNT**2

# Returns are heavy-tailed if fewer episodes than this account for their variance. The skewness of their mean
# is then above 1 / sqrt(20) = 0.22, close to the limit of 0.2 in Cochran's rule for a normal approximation.
MIN_INFLUENTIAL_EPISODE_COUNT = 20

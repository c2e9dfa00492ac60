"""The empirical constants of off-policy evaluation and policy improvement.

Each comment says whether a value is derived or is a heuristic. `benchmarks/decision_quality.py` measures
their joint effect on interval coverage and on the rate of harmful policy changes.
`tests/offline/test_calibration.py` tests the loss margin, the gain variance factor and the outlier threshold.
`test_rare_rewards.py` and `test_propensities.py` in the same directory test the limits of those features.
"""

# Cross-fitting

# The conventional count. Each fold's policy is selected on only 4/5 of the log, so the cross-fitted value has
# a small downward bias.
FOLD_COUNT = 5

# A group with fewer episodes keeps the behavior policy. A variance within a fold needs 2 episodes.
MIN_CROSS_FITTING_EPISODE_COUNT = 2 * FOLD_COUNT

# The steps of each fold also select the policies of the other folds, so the fold estimates are correlated.
# The covariance terms can be as large as the variance terms, which doubles the variance of the mean gain.
GAIN_VARIANCE_FACTOR = 2

# Policy iteration

# The non-inferiority margin, in standard deviations of a state's TD target: the confidence interval of a
# new action's advantage must exclude a larger loss. A heuristic. With 0, every change would have to be
# significant by itself, which would reject many small changes whose sum is significant.
LOSS_MARGIN = 0.25

# An action with fewer than sqrt(state visits) / RARE_ACTION_DIVISOR steps has a non-inferiority margin of 0.
# A heuristic: the held-out folds have too few of its steps to detect a loss.
RARE_ACTION_DIVISOR = 3

# An action is not selected if at least this fraction of its steps lead to an undetermined state, because
# most of its value would then be imputed.
MAX_UNDETERMINED_SUCCESSOR_FRACTION = 0.5

# A fragile change (see `MIN_FRAGILITY_INDEX`) is not selected if the effective event count of its group or
# its state, as defined in `fragility`, is below these limits. They are the usual minimums for the normal
# approximation of a mean, and of a binomial count. `MIN_STATE_EVENT_COUNT` applies only if the group's states
# with rare rewards together have fewer than `MIN_GROUP_EVENT_COUNT` events.
MIN_GROUP_EVENT_COUNT = 30
MIN_STATE_EVENT_COUNT = 10

# `MIN_STATE_EVENT_COUNT` is capped at this fraction of the state's steps, because the confidence interval of
# an advantage already allows for a small sample of a common outcome. A heuristic: at 0.05, the gain in the
# `icu` benchmark decreases.
MAX_RARE_EVENT_FRACTION = 0.02

# A change is *fragile* if its fragility index, n(s, a) * advantage / event size, is at most this. A
# heuristic.
MIN_FRAGILITY_INDEX = 5

# A state is not changed if this fraction of its behavior policy's value is unsupported, because the baseline
# of its advantages is then confounded. A heuristic.
MAX_UNSUPPORTED_BASELINE_FRACTION = 0.05

# A bound on the running time. Every iteration improves the policy, so stopping early is safe.
MAX_POLICY_ITERATION_COUNT = 50

# The prior effect size

# P(Z > 1) for a standard normal Z, rounded. The critical value at this level is one standard error.
ONE_SIGMA_TAIL_PROBABILITY = 0.16

# One of m effect sizes is an outlier if its chi-squared statistic, minus 1, exceeds 2 ln(m) + this offset.
# The maximum of m such statistics grows as 2 ln(m). The offset keeps the family-wise error rate below 1%.
OUTLIER_THRESHOLD_OFFSET = 6

# Propensity weights

# Propensities with a smaller coefficient of variation, such as 0.33 and 0.333, differ only by rounding.
MAX_CONSTANT_PROPENSITY_VARIATION = 0.01

# The family-wise error rate of the test that every action had a positive propensity in every visit.
POSITIVITY_TEST_ERROR_RATE = 0.01

# Off-policy evaluation

# The sandwich variance of a mean over fewer clusters is unreliable, so the steps of each cluster are then
# assumed to be perfectly correlated. A heuristic.
MIN_SANDWICH_UNIT_COUNT = 5

# A value is null if at least this fraction of the target policy's future steps is unsupported. A heuristic:
# the estimate would then mostly describe the behavior policy, which is imputed for those steps.
MAX_UNSUPPORTED_STEP_FRACTION = 0.75

# A value is also null if an episode reaches an unsupported step with at least this probability. Its interval
# would then cover almost the whole range of observed returns.
MAX_UNSUPPORTED_HIT_PROBABILITY = 0.99

# The largest variance of a variable whose range has length 1 (Popoviciu's inequality). Multiplied by a
# squared scale, it is a conservative prior variance where the sample variance is unreliable.
MAX_UNIT_RANGE_VARIANCE = 0.25

# The number of random probe vectors that estimate the variances of all values. With k probes, a variance has
# a relative standard error of at most sqrt(2 / k): 25% at the minimum, and 6% at the maximum.
MIN_PROBE_COUNT = 32
MAX_PROBE_COUNT = 512

# Within that range, the probe count is this number of matrix entries (16 MiB) divided by the row count.
PROBE_MATRIX_ENTRY_COUNT = 2**21

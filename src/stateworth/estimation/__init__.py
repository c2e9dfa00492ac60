"""State values, confidence intervals and diagnostics from the episodes of a log.

Arrays have one entry per *node*. The nodes are the states, followed by one *start node* for each group, whose
value is the expected return of an episode. A *group* is one combination of the values of the `by` columns.
`tabular.fit_tabular_values` runs these steps:

1. `sufficient_statistics` sums the Monte Carlo and TD targets, in a first pass over the log.
2. `bellman_system` solves for the values.
3. `residuals` sums the residuals of each cluster or episode, in a second pass.
4. `variance` computes the sandwich variance, with the small-sample prior of `variance_prior`.
5. For the method `auto`, `markov_test` compares Monte Carlo with batch TD, and `shrinkage` combines them.
6. `numerics.intervals` computes the intervals.
7. `extrapolation` and `drift_test` widen them for values that extend beyond the longest episodes, and
   `heavy_tails` for unobserved extreme rewards. `tabular` widens them for imputed values, and clips them.

`horizon` runs the same steps for the value of the next N steps, with `horizon_model`, `horizon_returns` and
`horizon_starts`.

`inputs` reads the log beforehand. If the log has censored waiting times, `censoring` adjusts its episodes,
using `censoring_curves` and `censoring_influence`. The resulting intervals are widened by `censoring_limits`
if the reward is the waiting time, and otherwise by `censoring_outcomes`.
`state_values` builds the result from `result_tables` and `findings`. `calibration` holds the empirical
constants of every step.
"""

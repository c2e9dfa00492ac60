"""Value functions of feature columns, fitted to a log by TD(lambda) with function approximation.

`estimation.fitted_values` is the entry point. `log_steps` converts the log to steps between feature rows, and
`censored_waits` splits the waiting times if some are censored. A *cluster* is a set of episodes that may be
correlated; by default, each episode is a cluster. `fitting.fit_value_function` works in four stages:

1. The columns are encoded (`approximation.column_encoder`), the clusters are divided into folds
   (`transitions`), and the range of the returns is determined (`return_scale`).
2. For each candidate lambda and each fold, one predictor is fitted to the lambda-returns of the other folds.
   It is a small neural network (`training`, `networks`), or a copy of the user's regressor (`regressors`).
3. The candidates are weighted by how well they predict held-out returns (`stacking`). A small lambda has the
   least variance, but is biased if the features are not Markov; the held-out returns reveal that bias.
4. The weighted predictors form a `model.ValueFunction`, which gives values and intervals for any rows.
   `small_samples` and `extrapolation` widen the intervals, and `serialization` converts it to plain arrays.

`feature_model` adapts the value function to `predict` and `save`. `start_value`, `diagnostics` and `findings`
compute the rest of the result.

The result depends on the seed, and not on the number of workers. Importing the modules imports Numba, so
import them lazily.
"""

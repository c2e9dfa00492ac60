"""The deferred second pass over a log, which counts its transitions if `problem` receives the estimate."""

from dataclasses import replace
from functools import partial

from stateworth.estimation.inputs import EstimationSettings
from stateworth.logs.options import LogOptions
from stateworth.results.transition_counts import TransitionCounter, TransitionCounts, raise_input_error
from stateworth.tables.snapshots import ChunkOpener
lazy from stateworth.offline.transition_histogram import count_log_transitions


def make_transition_counter(
    reopen_log: ChunkOpener, options: LogOptions, settings: EstimationSettings
) -> TransitionCounter:
    """Return `Estimate.transition_counter`, which reads the log only when it is called."""
    if options.features:
        name, reason = "features", "a problem needs discrete states. Estimate with `state` instead"
    elif options.player:
        name, reason = "player", "a problem has one decision maker, and a game has two"
    elif settings.horizon is not None:
        name, reason = "horizon", "a problem has no horizon. Estimate without it, and solve with `sweeps`"
    else:
        # An executor cannot be pickled, and it may have shut down before the call.
        return partial(_count_transitions, reopen_log, options, replace(settings, executor=None))
    return partial(raise_input_error, f"An estimate with `{name}` cannot be a problem, because {reason}.")


def _count_transitions(
    reopen_log: ChunkOpener, options: LogOptions, settings: EstimationSettings
) -> TransitionCounts:
    return count_log_transitions(reopen_log(), options, settings)  # Only this call triggers the lazy import.

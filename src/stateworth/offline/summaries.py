"""The titles and summaries of action values, target-policy values and policy improvements."""

from stateworth.messages import format_count, format_estimate
from stateworth.methods.base import Method
from stateworth.numerics.intervals import IntervalEstimate
from stateworth.offline.dataset import OfflineDataset
from stateworth.offline.improvement import PolicyImprovement

_BEHAVIOR_POLICY = "the behavior (logged) policy"


def format_value_title(data: OfflineDataset, policy_name: str, by_action: bool) -> str:
    """Return the title of a table of values under the policy `policy_name`, with the reward's unit."""
    title = f"Expected return from each {'state and action' if by_action else 'state'} under {policy_name}"
    return f"{title}, in {data.log.reward_unit}" if data.log.reward_unit else title


def summarize_action_values(
    data: OfflineDataset, method: Method, behavior_return: IntervalEstimate
) -> tuple[str, ...]:
    """Summarize the action values that `method` estimated, with each group's `behavior_return`."""
    return (
        _describe_return(data, _BEHAVIOR_POLICY, behavior_return),
        "An action value is the expected return from taking the action once and then following that policy.",
        _describe_method(data, method),
    )


def summarize_policy_values(
    data: OfflineDataset, method: Method, target_return: IntervalEstimate, wis_return: IntervalEstimate | None
) -> tuple[str, ...]:
    """Summarize an off-policy evaluation.

    Args:
        data: The log.
        method: The method that estimated `target_return`.
        target_return: Each group's expected return under the target policy.
        wis_return: That return by weighted importance sampling (WIS), or None if `method` is WIS.
    """
    sentences = [_describe_return(data, "the target policy", target_return)]
    if data.dataset.group_count == 1:
        behavior_text = _format_return(data, data.estimate_behavior_return())
        sentences.append(f"Under {_BEHAVIOR_POLICY}, it is {behavior_text}.")
        if wis_return is not None:
            sentences.append(
                "As a cross-check, the target policy's return by weighted importance sampling is "
                f"{_format_return(data, wis_return)}."
            )
    return (
        *sentences,
        _describe_method(data, method),
        "If the target policy was selected using this log, its values are biased upward. In that case, use "
        "a new log or the held-out estimate that improve reports.",
    )


def summarize_improvement(data: OfflineDataset, improvement: PolicyImprovement) -> tuple[str, ...]:
    """Summarize `improvement`. The first sentence begins "No gain is shown" unless a gain is significant."""
    conclusion = _describe_conclusion(data, improvement)
    behavior_sentence = _describe_return(data, _BEHAVIOR_POLICY, improvement.behavior_return)
    if not improvement.is_changed.any():
        return conclusion, behavior_sentence

    visited_states = format_count(int((data.mdp.visit_counts > 0).sum()), "state")
    change_sentence = f"The policy changes in {improvement.changed_state_counts.sum():,} of {visited_states}."
    if data.dataset.group_count > 1:
        return (
            conclusion,
            change_sentence,
            _describe_return(data, "both policies", improvement.improved_return),
        )
    return (
        conclusion,
        f"The gain per episode is {_format_return(data, improvement.gain)}.",
        behavior_sentence,
        f"Under the improved policy, it is {_format_return(data, improvement.improved_return)}, "
        "estimated on held-out episodes.",
        change_sentence,
    )


def _describe_conclusion(data: OfflineDataset, improvement: PolicyImprovement) -> str:
    if not improvement.is_changed.any():
        return "No gain is shown: the log supports no change, so the result is the logged policy."
    is_significant = improvement.is_changed & (improvement.gain.low > 0)
    if not is_significant.any():
        return "No gain is shown: the changes may help, but their gain is not statistically significant."
    if data.is_non_markov.any():
        return (
            "The improved policy appears better, but the state is not Markov, so the gain cannot be trusted."
        )
    conclusion = "The improved policy is better than the logged policy"
    if len(is_significant) > 1:
        conclusion += f" in {is_significant.sum():,} of {len(is_significant):,} groups"
    return f"{conclusion}."


def _describe_return(data: OfflineDataset, policy_name: str, estimate: IntervalEstimate) -> str:
    """Return a sentence that states `estimate` or, if there are several groups, refers to its table."""
    quantity = "the expected return per episode"
    reward_name = data.log.reward_name
    if reward_name and reward_name.lower() != "reward":
        quantity += f" ({'discounted sum' if data.gamma < 1 else 'sum'} of {reward_name!r})"
    if (group_count := data.dataset.group_count) > 1:
        return f"For each of {group_count:,} groups, the overall table gives {quantity} under {policy_name}."
    return f"Under {policy_name}, {quantity} is {_format_return(data, estimate)}."


def _describe_method(data: OfflineDataset, method: Method) -> str:
    episodes = format_count(float(data.mdp.episode_counts.sum()), "episode")
    return f"Estimated from {episodes} by the method {method.label!r}, with gamma {data.gamma:g}."


def _format_return(data: OfflineDataset, estimate: IntervalEstimate) -> str:
    """Format the `estimate` of a single group in the unit of the reward."""
    return format_estimate(
        estimate.value.item(), estimate.low.item(), estimate.high.item(), data.level, data.log.reward_unit
    )

"""The control methods that learn a model and plan with it: their parameters and defaults."""

from stateworth.methods.base import RuleConfig
from stateworth.methods.control import q_learning
from stateworth.methods.families import ControlMethod
from stateworth.methods.grid import Sweepable
from stateworth.methods.planning import DYNA_Q, DYNA_Q_PLUS, PRIORITIZED_SWEEPING, PlanningConfig
from stateworth.methods.schedules import ScheduleSpec
from stateworth.validation import parse_float, parse_int

_MAX_PLANNING_COUNT = 10_000  # Bounds the time for which a compiled loop cannot be interrupted.
_MAX_WINDOW = 10**9  # Compiled code counts the steps of a pair in 32 bits.


class DynaQ(ControlMethod):
    """Dyna-Q and Dyna-Q+ (Sutton and Barto, sections 8.2 and 8.3).

    Q-learning is applied to each real step, and to steps that are sampled from a learned model.

    A list of values for any parameter except `initial` creates a parameter sweep, which `compare` accepts.

    Args:
        planning: The number of planning updates after each real step. With 0, the method is Q-learning.
        bonus: The kappa of Dyna-Q+. Planning adds bonus * sqrt(tau) to the reward of a state-action pair
            that was last tried tau steps ago.
        window: The model estimates the probabilities and rewards of a state-action pair with the step size
            1 / min(n, window). The default gives sample averages, and 1 the book's model: the latest step.
        step: The step size: a number from 0 to 1, a formula such as "1/n" or "n^-0.7", or a function of n,
            where n counts the real steps of the state-action pair.
        epsilon: The probability of a uniformly random action: like `step`, with n counting state visits, or
            a function of `episode`. The default is 0.1, or 0 with `temperature` or `ucb`.
        temperature: Selects actions with probabilities proportional to exp(Q(S, a) / temperature).
        ucb: Selects the action that maximizes Q(S, a) + ucb sqrt(ln N(S) / N(S, a)).
        initial: The initial action value: a number, or per-state values as for `TD`.
        label: The name in result tables. The default is the method's name and the arguments given.

    Raises:
        InputError: If a parameter is unknown or a value is invalid.
    """

    name = "dyna-q"

    def __init__(
        self,
        *,
        planning: Sweepable[int] = 5,
        bonus: Sweepable[float] = 0,
        window: Sweepable[int] = _MAX_WINDOW,
        step: Sweepable[ScheduleSpec] = 0.1,
        epsilon: Sweepable[ScheduleSpec] | None = None,
        temperature: Sweepable[float] | None = None,
        ucb: Sweepable[float] | None = None,
        initial: object = 0,
        label: str | None = None,
    ) -> None:
        self.planning = parse_int("planning", planning, 0, _MAX_PLANNING_COUNT)
        self.bonus = parse_float("bonus", bonus, 0)
        self.window = parse_int("window", window, 1, _MAX_WINDOW)
        super().__init__(
            step=step, epsilon=epsilon, temperature=temperature, ucb=ucb, initial=initial, label=label
        )

    @property
    def rule_config(self) -> RuleConfig:
        planner = DYNA_Q_PLUS if self.bonus else DYNA_Q
        planning = PlanningConfig(planner, self.planning, self.window, bonus=self.bonus)
        return self._create_config(q_learning)._replace(planning=planning if self.planning else None)


class PrioritizedSweeping(ControlMethod):
    """Prioritized sweeping (Sutton and Barto, section 8.4).

    It applies expected updates from a learned model, first to the state-action pairs with the largest error.

    A list of values for any parameter except `initial` creates a parameter sweep, which `compare` accepts.

    Args:
        planning: The number of planning updates after each real step. With 0, the method is Q-learning.
        threshold: The theta of the book. A state-action pair is queued if its error exceeds it.
        window: The model estimates the probabilities and rewards of a state-action pair with the step size
            1 / min(n, window). The default gives sample averages, and 1 the book's model: the latest step.
        step: The step size: a number from 0 to 1, a formula such as "1/n" or "n^-0.7", or a function of n,
            where n counts the real steps of the state-action pair. The default is 1, because an expected
            update has no sampling noise. With `planning=0`, it is the 0.1 of Q-learning.
        epsilon: The probability of a uniformly random action: like `step`, with n counting state visits, or
            a function of `episode`. The default is 0.1, or 0 with `temperature` or `ucb`.
        temperature: Selects actions with probabilities proportional to exp(Q(S, a) / temperature).
        ucb: Selects the action that maximizes Q(S, a) + ucb sqrt(ln N(S) / N(S, a)).
        initial: The initial action value: a number, or per-state values as for `TD`.
        label: The name in result tables. The default is the method's name and the arguments given.

    Raises:
        InputError: If a parameter is unknown or a value is invalid.
    """

    name = "prioritized-sweeping"

    def __init__(
        self,
        *,
        planning: Sweepable[int] = 5,
        threshold: Sweepable[float] = 0,
        window: Sweepable[int] = _MAX_WINDOW,
        step: Sweepable[ScheduleSpec] | None = None,
        epsilon: Sweepable[ScheduleSpec] | None = None,
        temperature: Sweepable[float] | None = None,
        ucb: Sweepable[float] | None = None,
        initial: object = 0,
        label: str | None = None,
    ) -> None:
        self.planning = parse_int("planning", planning, 0, _MAX_PLANNING_COUNT)
        self.threshold = parse_float("threshold", threshold, 0)
        self.window = parse_int("window", window, 1, _MAX_WINDOW)
        if step is None:
            step = 1 if self.planning else 0.1
        super().__init__(
            step=step, epsilon=epsilon, temperature=temperature, ucb=ucb, initial=initial, label=label
        )

    @property
    def rule_config(self) -> RuleConfig:
        planning = PlanningConfig(PRIORITIZED_SWEEPING, self.planning, self.window, threshold=self.threshold)
        return self._create_config(q_learning)._replace(planning=planning if self.planning else None)

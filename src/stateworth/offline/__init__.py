"""Offline reinforcement learning from a log: action values, off-policy evaluation and policy improvement.

The *behavior policy* mu is the policy that generated the log. A *target policy* pi is one to be evaluated.

These terms are used throughout the package:

- A *pair* is a state and an action that the log takes in that state. See `empirical_mdp`.
- A *group* is one combination of the values of the `by` columns. Each group is estimated separately.
- A *node* is a state, or the *start node* of a group, whose value is the expected return of an episode.
- A *unit* is an independent sampling unit: a cluster if the log has clusters, and otherwise an episode.
"""

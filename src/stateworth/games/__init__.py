"""Two-player zero-sum games, and learning their state values by self-play."""

"""Generate the sample logs in this directory. All of them are simulated, with fixed seeds."""

import random
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import count
from pathlib import Path
from typing import NamedTuple

import polars as pl

type Distribution = dict[str, int]  # The relative probability of each label.
type Row = dict[str, object]


class Activity(NamedTuple):
    """An activity of a support case."""

    mean_hours: float  # The mean of the exponential delay until the next activity.
    next_activities: Distribution


class Channel(NamedTuple):
    """A marketing channel."""

    frequency: int  # Its percentage of all contacts with customers.
    conversion_probability: float  # What each contact adds to the probability of a sale.


# For each page and action, the distribution of the next page. "paid" and "left" are terminal.
SHOP_TRANSITIONS: dict[str, dict[str, Distribution]] = {
    "home": {
        "banner": {"search": 30, "product": 20, "left": 50},
        "bestsellers": {"search": 25, "product": 45, "left": 30},
    },
    "search": {
        "list": {"product": 55, "search": 15, "left": 30},
        "filters": {"product": 57, "search": 15, "left": 28},
    },
    "product": {
        "plain": {"cart": 25, "search": 25, "product": 10, "left": 40},
        "reviews": {"cart": 45, "search": 20, "product": 10, "left": 25},
    },
    "cart": {
        "plain": {"checkout": 65, "product": 10, "left": 25},
        "upsell": {"checkout": 35, "product": 25, "left": 40},
    },
    "checkout": {
        "sign_in": {"paid": 50, "cart": 10, "left": 40},
        "guest": {"paid": 80, "cart": 5, "left": 15},
    },
}
SHOP_SESSION_COUNT = 1000
SHOP_START_PAGES: Distribution = {"home": 6, "search": 2, "product": 2}
SHOP_ACTION_WEIGHTS = [7, 3]  # The behavior policy takes a page's first action 7 times in 10.
PHONE_ABANDONMENT_PROBABILITY = 0.25  # At the moment of payment.
MIN_ORDER_VALUE = 20
MAX_ORDER_VALUE = 80

SUPPORT_ACTIVITIES = {
    "opened": Activity(3, {"triaged": 1}),
    "triaged": Activity(6, {"answered": 55, "asked customer": 25, "escalated": 20}),
    "asked customer": Activity(40, {"answered": 60, "escalated": 20, "closed": 20}),
    "escalated": Activity(70, {"answered": 75, "asked customer": 25}),
    "answered": Activity(20, {"closed": 85, "reopened": 15}),
    "reopened": Activity(8, {"answered": 50, "escalated": 50}),
}
SUPPORT_CASE_COUNT = 500
FIRST_CASE_ID = 1001
SUPPORT_START_TIME = datetime(2025, 3, 3, 8)
SUPPORT_EXPORT_TIME = datetime(2025, 5, 1)
DELAY_FACTOR_BY_CLERK = {"desk 1": 1, "desk 2": 1, "desk 3": 1, "desk 4": 1.5}
MIN_DELAY_HOURS = 0.1

MARKETING_CHANNELS = {
    "search": Channel(35, 0.10),
    "social": Channel(30, 0.02),
    "display": Channel(20, 0.01),
    "email": Channel(15, 0.18),
}
MARKETING_PATH_COUNT = 20_000
PATH_LENGTH_WEIGHTS = {1: 4, 2: 3, 3: 2, 4: 1}

GAME_COUNT = 280
GAME_SECONDS = 1200
POSSESSION_SECONDS = 15, 45  # The range of the length of a possession.
POINT_WEIGHTS = {2: 7, 3: 3}  # The points of a possession that scores.
SCORING_PROBABILITY = 0.47
SCORING_PROBABILITY_PER_RATING_POINT = 0.005
RATING_STANDARD_DEVIATION = 6  # Of the home team's rating minus the visitors'.

SERIES_COUNT = 300
KICKOFF_YARDS_TO_GOAL = 75
FIRST_DOWN_YARDS = 10
ZONE_YARDS = 25  # The log gives the distance to the goal in ranges of this width.
PLAY_GAINS = [-3, 0, 0, 0, 1, 2, 3, 4, 6, 9, 14, 25]  # In yards. All are equally probable.
FIELD_GOAL_YARDS = 35
FIELD_GOAL_PROBABILITY = 0.8
PUNT_YARDS = 35

CUSTOMER_COUNT = 600
SUBSCRIPTION_MONTH_COUNT = 24
PLAN_FEES = {"trial": 0, "basic": 10, "premium": 25, "canceled": 0}
PLAN_TRANSITIONS: dict[str, Distribution] = {
    "trial": {"basic": 45, "premium": 15, "canceled": 40},
    "basic": {"basic": 83, "premium": 5, "canceled": 12},
    "premium": {"premium": 86, "basic": 8, "canceled": 6},
}


def sample_key[T](rng: random.Random, weights: dict[T, int]) -> T:
    """Sample a key of `weights`, with a probability proportional to its value."""
    return rng.choices(list(weights), list(weights.values()))[0]


def generate_shop_transitions(rng: random.Random) -> Iterator[Row]:
    """Yield the steps of visits to an online shop. The action is the version of the page that was shown."""
    for session in range(1, SHOP_SESSION_COUNT + 1):
        device = rng.choice(["phone", "desktop"])
        page = sample_key(rng, SHOP_START_PAGES)
        step = 0
        while page in SHOP_TRANSITIONS:
            action = rng.choices(list(SHOP_TRANSITIONS[page]), SHOP_ACTION_WEIGHTS)[0]
            next_page = sample_key(rng, SHOP_TRANSITIONS[page][action])
            if device == "phone" and next_page == "paid" and rng.random() < PHONE_ABANDONMENT_PROBABILITY:
                next_page = "left"
            reward = round(rng.uniform(MIN_ORDER_VALUE, MAX_ORDER_VALUE), 2) if next_page == "paid" else 0.0
            yield {
                "session": session,
                "step": step,
                "device": device,
                "state": page,
                "action": action,
                "reward": reward,
                "next_state": next_page,
            }
            page = next_page
            step += 1


def generate_support_events(rng: random.Random) -> Iterator[Row]:
    """Yield the events of support cases. A case that is still open at the time of the export is truncated."""
    period = SUPPORT_EXPORT_TIME - SUPPORT_START_TIME
    for case_index in range(SUPPORT_CASE_COUNT):
        case_id = FIRST_CASE_ID + case_index
        timestamp = SUPPORT_START_TIME + period * case_index / SUPPORT_CASE_COUNT
        clerk = rng.choice(list(DELAY_FACTOR_BY_CLERK))
        activity = "opened"
        while timestamp < SUPPORT_EXPORT_TIME:
            yield {"case_id": case_id, "timestamp": timestamp, "activity": activity, "clerk": clerk}
            if activity == "closed":
                break
            mean_hours = SUPPORT_ACTIVITIES[activity].mean_hours * DELAY_FACTOR_BY_CLERK[clerk]
            timestamp += timedelta(hours=MIN_DELAY_HOURS + rng.expovariate(1 / mean_hours))
            activity = sample_key(rng, SUPPORT_ACTIVITIES[activity].next_activities)


def generate_marketing_paths(rng: random.Random) -> Iterator[Row]:
    """Yield the sequence of channels that reached each customer, and whether a sale followed."""
    frequencies = [channel.frequency for channel in MARKETING_CHANNELS.values()]
    for _ in range(MARKETING_PATH_COUNT):
        length = sample_key(rng, PATH_LENGTH_WEIGHTS)
        path = rng.choices(list(MARKETING_CHANNELS), frequencies, k=length)
        conversion_probability = sum(MARKETING_CHANNELS[name].conversion_probability for name in path)
        yield {"path": " > ".join(path), "converted": int(rng.random() < conversion_probability)}


def generate_plays(rng: random.Random) -> Iterator[Row]:
    """Yield the possessions of short basketball games. A tie is decided at random."""
    for game in range(1, GAME_COUNT + 1):
        rating_gap = round(rng.gauss(0, RATING_STANDARD_DEVIATION))
        possession = rng.choice(["home", "away"])
        seconds_left, lead = GAME_SECONDS, 0
        rows: list[Row] = []
        while seconds_left > 0:
            state = {"seconds_left": seconds_left, "lead": lead, "possession": possession}
            rows.append({"game": game, "step": len(rows), **state, "rating_gap": rating_gap})
            sign = 1 if possession == "home" else -1
            if rng.random() < SCORING_PROBABILITY + sign * rating_gap * SCORING_PROBABILITY_PER_RATING_POINT:
                lead += sign * sample_key(rng, POINT_WEIGHTS)
            seconds_left -= rng.randint(*POSSESSION_SECONDS)
            possession = "away" if possession == "home" else "home"
        home_won = int(lead > 0 if lead else rng.random() < 0.5)
        yield from (row | {"home_won": home_won} for row in rows)


def generate_downs(rng: random.Random) -> Iterator[Row]:
    """Yield the plays of simplified football. An episode lasts until the next score, by either team."""
    for series in range(1, SERIES_COUNT + 1):
        team, opponent = rng.sample(["Lions", "Bears"], 2)
        yards_to_goal, down, yards_to_go = KICKOFF_YARDS_TO_GOAL, 1, FIRST_DOWN_YARDS
        for play in count():
            zone_start = (yards_to_goal - 1) // ZONE_YARDS * ZONE_YARDS
            zone = f"{zone_start + 1}-{zone_start + ZONE_YARDS}"
            row = {"series": series, "play": play, "team": team, "down": down, "yards_to_goal": zone}
            if down < 4:
                gain = rng.choice(PLAY_GAINS)
                points = 7 * (gain >= yards_to_goal)
            else:  # A field goal attempt if the goal is near, and otherwise a punt.
                gain = 0 if yards_to_goal <= FIELD_GOAL_YARDS else PUNT_YARDS
                points = 3 * (gain == 0 and rng.random() < FIELD_GOAL_PROBABILITY)
            yield row | {"points": points}
            if points:
                break
            yards_to_goal, yards_to_go = min(max(yards_to_goal - gain, 1), 99), yards_to_go - gain
            if down == 4:
                team, opponent, yards_to_goal = opponent, team, 100 - yards_to_goal
            if down == 4 or yards_to_go <= 0:
                down, yards_to_go = 1, FIRST_DOWN_YARDS
            else:
                down += 1


def generate_subscriptions(rng: random.Random) -> Iterator[Row]:
    """Yield the paid months of subscribers. Those who still subscribe at the export are truncated."""
    for customer in range(1, CUSTOMER_COUNT + 1):
        plan = "trial"
        for month in range(rng.randrange(SUBSCRIPTION_MONTH_COUNT), SUBSCRIPTION_MONTH_COUNT):
            date_text = f"{2024 + month // 12}-{month % 12 + 1:02}"
            yield {"customer": customer, "month": date_text, "plan": plan, "fee": PLAN_FEES[plan]}
            if plan == "canceled":
                break
            plan = sample_key(rng, PLAN_TRANSITIONS[plan])


def main() -> None:
    output_directory = Path(__file__).parent

    transitions = pl.DataFrame(generate_shop_transitions(random.Random(1)))
    transitions.write_csv(output_directory / "shop.csv")

    events = pl.DataFrame(generate_support_events(random.Random(2))).sort("timestamp")
    events = events.with_columns(done=pl.col("activity") == "closed")
    events.write_csv(output_directory / "support.csv", datetime_format="%Y-%m-%d %H:%M:%S")

    paths = pl.DataFrame(generate_marketing_paths(random.Random(3)))
    path_counts = paths.group_by(pl.all()).len("count")
    path_counts = path_counts.sort("count", "path", "converted", descending=[True, False, False])
    path_counts.write_csv(output_directory / "marketing.csv")

    pl.DataFrame(generate_plays(random.Random(4))).write_csv(output_directory / "plays.csv")
    pl.DataFrame(generate_downs(random.Random(5))).write_csv(output_directory / "downs.csv")
    pl.DataFrame(generate_subscriptions(random.Random(6))).write_csv(output_directory / "subscriptions.csv")


if __name__ == "__main__":
    main()

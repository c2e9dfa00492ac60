"""Train a backgammon player, and measure its points per game against pubeval, with and without search.

Usage: python -m benchmarks.backgammon_strength GAMES [--method METHOD] [--output FILE.npz] ...
GAMES is the number of training games, or the .npz file of a trained player.
"""

import argparse
import sys
from functools import partial

import stateworth as sw
from benchmarks.pubeval import WEIGHTS_PATH, Pubeval
from stateworth.games.matches import StreamKeys, play_match
from stateworth.games.moves import select_best_moves
from stateworth.results.player import summarize_points


def print_match(player, game_count, seed, *, search):
    strategy = partial(select_best_moves, player.value_function, search=search)
    points = play_match(player.game, strategy, Pubeval(), StreamKeys.from_seed(seed).matches, game_count)
    value, low, high = summarize_points(player.game, points).row(0)
    cells = [f"{player.episodes:,}", "yes" if search else "no", f"{game_count:,}"]
    cells += [f"{value:+.3f} ({low:+.3f} to {high:+.3f})", f"{(points > 0).mean():.1%}"]
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games")
    parser.add_argument("--method")
    parser.add_argument("--output")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--match-games", type=int, default=50_000)
    parser.add_argument(
        "--search-games", type=int, default=0, help="The length of a second match, with search."
    )
    options = parser.parse_args()
    if not WEIGHTS_PATH.is_file():
        print(f"Skipped: the weights of pubeval are not at {WEIGHTS_PATH}.", file=sys.stderr)
        return
    if options.games.endswith(".npz"):
        player = sw.load(options.games)
    else:
        player = sw.train("backgammon", options.method, episodes=options.games, seed=options.seed)
    if options.output:
        player.save(options.output)
    print("| Training games | Search | Games against pubeval | Points per game (95% interval) | Wins |")
    print("|--:|---|--:|--:|--:|")
    for game_count, search in [(options.match_games, False), (options.search_games, True)]:
        if game_count:
            print_match(player, game_count, options.seed, search=search)


if __name__ == "__main__":
    main()

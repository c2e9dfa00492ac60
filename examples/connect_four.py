"""Teach a network Connect Four by self-play. A cell is 1 for the player to move, -1 for the other, or 0."""

import stateworth as sw


def list_afterstates(state, dice, afterstates):
    count = 0
    for cell in range(42):  # Seven columns of six cells, each from the bottom up.
        if state[cell] == 0 and (cell % 6 == 0 or state[cell - 1] != 0):
            for other in range(42):
                afterstates[count, other] = -1 if other == cell else -state[other]
            count += 1
    return count


def get_result(state):
    discs = 0  # A bit for each disc of the player who has just moved, with a gap after each column.
    for cell in range(42):
        discs |= (state[cell] == -1) << (cell + cell // 6)
    for step in (1, 6, 7, 8):
        if discs & discs >> step & discs >> 2 * step & discs >> 3 * step:
            return -1
    return 0 if state[5::6].all() else None


def encode_state(state, features):
    for cell in range(42):
        features[cell], features[42 + cell] = state[cell] == 1, state[cell] == -1


rules = {"list_afterstates": list_afterstates, "get_result": get_result, "encode_state": encode_state}
CONNECT_FOUR = sw.Game(name="connect-four", start=[0] * 42, feature_count=84, **rules)

if __name__ == "__main__":
    print(*sw.train(CONNECT_FOUR, episodes=50_000).summary, sep="\n")

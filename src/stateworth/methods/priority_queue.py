"""The priority queue of prioritized sweeping: a binary max-heap of pair indices, in `model.queue`.

The root is at position 1, and the children of position p are at 2p and 2p + 1. Each pair stores its position,
so it is in the queue at most once. `heapq` cannot raise the priority of a queued item.
"""

from stateworth.methods.model import Model


def push_pair(model: Model, pair_index: int, priority: float) -> None:
    """Insert a pair into the queue. If it is already queued, keep the higher of its two priorities."""
    position = model.pairs[pair_index].queue_position
    if not position:
        model.totals[0].queue_length += 1
        position = model.totals[0].queue_length
    elif priority <= model.queue[position].priority:
        return
    while position > 1 and model.queue[position // 2].priority < priority:
        parent = model.queue[position // 2]
        _store_entry(model, position, parent.pair_index, parent.priority)
        position //= 2
    _store_entry(model, position, pair_index, priority)


def pop_pair(model: Model) -> int:
    """Remove the pair with the highest priority from the non-empty queue, and return its index."""
    queue, totals = model.queue, model.totals[0]
    top_index = queue[1].pair_index
    last_entry = queue[totals.queue_length]
    totals.queue_length -= 1
    position = 1
    while 2 * position <= totals.queue_length:
        child = 2 * position
        if child < totals.queue_length:
            child += queue[child + 1].priority > queue[child].priority
        if queue[child].priority <= last_entry.priority:
            break
        _store_entry(model, position, queue[child].pair_index, queue[child].priority)
        position = child
    _store_entry(model, position, last_entry.pair_index, last_entry.priority)
    model.pairs[top_index].queue_position = 0
    return top_index


def _store_entry(model: Model, position: int, pair_index: int, priority: float) -> None:
    entry = model.queue[position]
    entry.pair_index, entry.priority = pair_index, priority
    model.pairs[pair_index].queue_position = position

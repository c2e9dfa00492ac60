"""Breadth-first search and reachability in directed graphs.

Graphs are in CSR form: the successors of node v are `indices[indptr[v]:indptr[v + 1]]`.
"""

import numpy as np

from stateworth.array_types import BoolArray, IntArray
from stateworth.runtime.kernel_inputs import as_contiguous_array, as_unsigned_indices
from stateworth.runtime.lazy_kernel import LazyKernel


def transpose_graph(
    indptr: IntArray, indices: IntArray, edge_mask: BoolArray | None = None
) -> tuple[IntArray, IntArray]:
    """Return the `indptr` and `indices` of the reversed graph, keeping only the edges in `edge_mask`."""
    edge_mask = np.ones(len(indices), bool) if edge_mask is None else as_contiguous_array(edge_mask, bool)
    reversed_indptr = np.zeros(len(indptr), np.int64)
    reversed_indices = np.empty(np.count_nonzero(edge_mask), np.int32)
    _sort_edges_by_target(
        as_contiguous_array(indptr, np.int64),
        as_unsigned_indices(indices),
        edge_mask,
        reversed_indptr,
        reversed_indices,
    )
    return reversed_indptr, reversed_indices


@LazyKernel
def _sort_edges_by_target(
    indptr: IntArray,
    indices: IntArray,
    edge_mask: BoolArray,
    reversed_indptr: IntArray,
    reversed_indices: IntArray,
) -> None:
    """Fill `reversed_indptr`, which must be zero, and `reversed_indices` by a counting sort."""
    for edge in range(len(indices)):
        reversed_indptr[indices[edge]] += edge_mask[edge]
    for node in range(1, len(reversed_indptr)):
        reversed_indptr[node] += reversed_indptr[node - 1]
    # Each pointer is now at the end of its row. Filling the rows backward moves it to the start.
    for node in range(len(indptr) - 2, -1, -1):
        for edge in range(np.uint64(indptr[node]), np.uint64(indptr[node + 1])):
            if edge_mask[edge]:
                reversed_indptr[indices[edge]] -= 1
                reversed_indices[reversed_indptr[indices[edge]]] = node


def compute_bfs_order(
    indptr: IntArray, indices: IntArray, required_edge_counts: IntArray | BoolArray, visit_all: bool = False
) -> IntArray:
    """Return the visited nodes in breadth-first order.

    Args:
        indptr: The row pointers of the graph.
        indices: The target node of each edge.
        required_edge_counts: For each node, how many edges must reach it before it is visited. The search
            starts from the nodes with 0. Counts of 0 and 1 give an ordinary search, and in-degrees give
            Kahn's topological sort.
        visit_all: Whether to restart from an unvisited node whenever the queue is empty.
    """
    remaining_counts = required_edge_counts.astype(np.int32)
    order = np.empty(len(remaining_counts), np.int32)
    sources = np.flatnonzero(remaining_counts == 0)
    order[: len(sources)] = sources
    visited_count = _run_bfs(
        as_contiguous_array(indptr, np.int64),
        as_unsigned_indices(indices),
        remaining_counts,
        order,
        len(sources),
        visit_all,
    )
    return order[:visited_count]


@LazyKernel
def _run_bfs(
    indptr: IntArray,
    indices: IntArray,
    remaining_counts: IntArray,
    queue: IntArray,
    visited_count: int,
    visit_all: bool,
) -> int:
    """Append the visited nodes to the `visited_count` sources in `queue`, and return their total number."""
    restart_node = 0
    for head in range(len(queue)):
        if head == visited_count:
            if not visit_all:
                break
            while remaining_counts[restart_node] <= 0:
                restart_node += 1
            remaining_counts[restart_node] = 0
            queue[visited_count] = restart_node
            visited_count += 1
        node = queue[head]
        for edge in range(np.uint64(indptr[node]), np.uint64(indptr[node + 1])):
            remaining_counts[indices[edge]] -= 1
            if remaining_counts[indices[edge]] == 0:
                queue[visited_count] = indices[edge]
                visited_count += 1
    return visited_count


def find_descendants(indptr: IntArray, indices: IntArray, source_mask: BoolArray) -> BoolArray:
    """Return whether each node is in `source_mask` or is reachable from a node in it."""
    is_reachable = np.array(source_mask, bool)
    if is_reachable.any() and not is_reachable.all():
        is_reachable[compute_bfs_order(indptr, indices, ~is_reachable)] = True
    return is_reachable


def find_ancestors(indptr: IntArray, indices: IntArray, node_mask: BoolArray) -> BoolArray:
    """Return whether each node is in `node_mask` or has a path to a node in it.

    Args:
        indptr: The row pointers of the graph.
        indices: The target node of each edge.
        node_mask: A mask of the destination nodes.
    """
    if np.all(node_mask) or not np.any(node_mask):
        return np.array(node_mask, bool)
    reversed_indptr, reversed_indices = transpose_graph(indptr, indices)
    return find_descendants(reversed_indptr, reversed_indices, node_mask)

"""Decides which nodes are stored in memory, and which of them each kernel computes.

A kernel computes elementwise operations in registers, and reads a transposed, sliced or broadcast array
through strides. It can also reduce over trailing axes and broadcast the result back, since it holds whole
rows. Every other dependency passes through memory, and so puts its consumer in a later phase.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from minidl.tracing.graph import ELEMENTWISE_OPERATIONS, REDUCTIONS, Node, list_ancestors

ALIASES = ("reshape", "stop_gradient")  # they keep every value at its row-major index
VIEWS = (*ALIASES, "broadcast", "transpose", "slice")
MAX_ROW_SIZE = 1 << 13  # the registers of a longer row would not fit the L2 cache


class Domain(NamedTuple):
    """What a kernel iterates over: `size` values, in rows of `row_size` if it reduces rows."""

    size: int
    row_size: int = 1


class Store(NamedTuple):
    """A kernel's write of `value` to the array of `node`: a copy, a reduction or part `part_index`."""

    node: Node
    value: Node
    part_index: int = 0


class Phase(NamedTuple):
    """Work that depends only on earlier phases."""

    stores: dict[Domain, list[Store]]
    """One kernel for each domain."""
    nodes: list[Node]
    """Matrix products and random draws, which have kernels of their own."""


def resolve_alias(node: Node, available: Collection[Node] = ()) -> Node:
    """Return the first node in `available`, or else the last, in the chain of aliases that ends in `node`."""
    while node.operation in ALIASES and node not in available:
        node = node.inputs[0]
    return node


def find_base(node: Node, available: Collection[Node] = ()) -> Node:
    """Return the node of which `node` is a view, or `node` itself if it is none or is `available`."""
    while node.operation in VIEWS and node not in available:
        node = node.inputs[0]
    return node


def _get_row_size(reduced: Node, expanded: Node) -> int:
    """Return the size of the axes in which the two shapes differ, or 0 unless those are the trailing axes."""
    row_size = expanded.size // reduced.size
    for axis in range(len(expanded.shape)):
        if reduced.shape[axis] != expanded.shape[axis]:
            return row_size if math.prod(expanded.shape[axis:]) == row_size <= MAX_ROW_SIZE else 0
    return 0


class Schedule:
    """The `phases` that compute `outputs`. The nodes in `available` are already in memory."""

    def __init__(self, outputs: Sequence[Node], available: Collection[Node]) -> None:
        self.available = available
        self.stored: set[Node] = set()
        self.row_domains: dict[Node, Domain] = {}  # of the nodes that need a kernel with whole rows
        self._inlined: set[Node] = set()  # the nodes that any kernel can compute or read, from their phase on
        self._phase_indices: dict[Node, int] = {}
        self._phases: defaultdict[int, Phase] = defaultdict(lambda: Phase(defaultdict(list), []))
        nodes = list_ancestors(outputs, available)
        for node in nodes:
            self._phase_indices[node] = self._schedule_node(node)
        for node in outputs:
            self._store_node(resolve_alias(node, available))
        self.phases = [self._phases[index] for index in sorted(self._phases)]
        read_nodes = {
            resolve_alias(source) for node in nodes if node.operation not in ALIASES for source in node.inputs
        }
        for index, phase in enumerate(self.phases):
            _merge_kernels(phase.stores)
            _postpone_kernels(phase.stores, self.phases[index + 1 :], read_nodes)

    def _schedule_node(self, node: Node) -> int:
        """Return the first phase in which a kernel can use `node`."""
        operation = node.operation
        if node in self.available or operation in ("input", "constant"):
            return 0
        if operation in ("matmul", "uniform"):
            phase_index = max(map(self._store_base, node.inputs), default=0)
            self._phases[phase_index].nodes.append(node)
            return phase_index + 1
        row_domain = self._find_row_domain(node)
        if operation == "assemble" or (operation in REDUCTIONS and not row_domain):
            return 1 + max(
                self._add_store(Store(node, value, index)) for index, value in enumerate(node.inputs)
            )

        self._inlined.add(node)
        if row_domain:
            self.row_domains[node] = row_domain
        elif operation in VIEWS and operation not in ALIASES:
            return self._store_base(node)
        return max(self._get_input_phase(source, row_domain) for source in node.inputs)

    def _find_row_domain(self, node: Node) -> Domain | None:
        """Return the domain of the row reductions that a kernel must compute with `node`, if any."""
        source = node.inputs[0]
        if node.operation in REDUCTIONS:
            row_size = _get_row_size(node, source)
            return Domain(source.size, row_size) if row_size else None
        if node.operation == "broadcast":
            domain = Domain(node.size, _get_row_size(source, node))
            return domain if self.row_domains.get(source) == domain else None
        if node.operation in ELEMENTWISE_OPERATIONS or node.operation in ALIASES:
            return next(filter(None, map(self.row_domains.get, node.inputs)), None)
        return None

    def _get_input_phase(self, source: Node, row_domain: Domain | None) -> int:
        """Return the first phase in which a kernel with `row_domain` can use `source`."""
        if self.row_domains.get(source, row_domain) == row_domain:
            return self._phase_indices[source]
        return self._store_node(resolve_alias(source, self.available))

    def _store_base(self, view: Node) -> int:
        """Store the node whose memory `view` reads. Return the first phase that can read it."""
        return self._store_node(find_base(view, self.available))

    def _store_node(self, node: Node) -> int:
        """Make sure that `node` is written to memory. Return the first phase that can read it."""
        phase_index = self._phase_indices[node]
        if node not in self._inlined:
            return phase_index
        if node not in self.stored:
            self.stored.add(node)
            domain = self.row_domains.get(node, Domain(node.size))
            self._phases[phase_index].stores[domain].append(Store(node, node))
        return phase_index + 1

    def _add_store(self, store: Store) -> int:
        """Schedule a reduction or a part of an assembled array, and return its phase."""
        value = store.value
        domain = self.row_domains.get(value)
        if domain is None or domain.size != value.size:
            domain = Domain(value.size)
        phase_index = self._get_input_phase(value, domain)
        self._phases[phase_index].stores[domain].append(store)
        return phase_index


def _merge_kernels(stores: dict[Domain, list[Store]]) -> None:
    """Move the stores that need no rows into a kernel of the same size that has them."""
    for domain in list(stores):
        if domain.row_size > 1:
            stores[domain] += stores.pop(Domain(domain.size), [])


def _postpone_kernels(
    stores: dict[Domain, list[Store]], later_phases: list[Phase], read_nodes: set[Node]
) -> None:
    """Merge each kernel whose results are not in `read_nodes` into a later one, which saves a pass."""
    for domain in list(stores):
        if domain.row_size == 1 and not any(store.node in read_nodes for store in stores[domain]):
            for phase in later_phases:
                if any(other.size == domain.size for other in phase.stores):
                    phase.stores[domain] += stores.pop(domain)
                    break

"""Launches the kernels of a schedule. Under a recorder this happens once, and each step replays them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from minidl import kernels
from minidl.kernels import interpreter
from minidl.kernels.interpreter import Instruction, Operand, Role
from minidl.tracing.graph import ELEMENTWISE_OPERATIONS, REDUCTIONS, Node, Region, list_ancestors
from minidl.tracing.scheduling import ALIASES, VIEWS, Domain, Schedule, Store, find_base, resolve_alias

_SAVED_OPERATIONS = (*REDUCTIONS, "matmul")  # they cost more to compute again than to keep


class RandomStream(NamedTuple):
    """The key of a layer's random numbers: the int64 seed, step and first sample, and the layer's index."""

    counters: np.ndarray
    layer_index: int


def _convert_region(region: Region) -> tuple[slice, ...]:
    return tuple(slice(axis.start, axis.stop if axis.stop >= 0 else None, axis.step) for axis in region)


def _list_statistics(nodes: list[Node]) -> list[Node]:
    """Return the elementwise nodes that derive from reductions without a broadcast, and so are small."""
    statistics = {node for node in nodes if node.operation in REDUCTIONS}
    for node in nodes:
        if node.operation in (*ELEMENTWISE_OPERATIONS, *ALIASES) and statistics.intersection(node.inputs):
            statistics.add(node)
    return [node for node in statistics if node.operation in ELEMENTWISE_OPERATIONS]


class Executor:
    """Computes nodes. `arrays` has each input's contiguous array, and receives every node that is stored."""

    def __init__(
        self, dtype: np.dtype, arrays: dict[Node, np.ndarray], random_stream: RandomStream | None = None
    ) -> None:
        self.dtype = dtype
        self.arrays = arrays
        self.random_stream = random_stream
        self._cleared_nodes: set[Node] = set()

    def compute_nodes(
        self, outputs: Sequence[Node], destinations: Sequence[tuple[Node, np.ndarray]] = ()
    ) -> list[np.ndarray]:
        """Return a contiguous array for each of `outputs`, and fill the contiguous `destinations`."""
        schedule = Schedule([*outputs, *(node for node, _ in destinations)], set(self.arrays))
        pending = {}  # the arrays that are being written, or that are reserved for a node
        for node, destination in destinations:
            source = resolve_alias(node, self.arrays)
            pending[source] = destination.reshape(source.shape)
        for phase in schedule.phases:
            for node in phase.nodes:
                self._launch_own_kernel(node, self._get_destination(node, pending))
            for domain, stores in phase.stores.items():
                program = _ProgramBuilder(self, schedule, domain)
                for store in stores:
                    program.add_store(store, self._get_destination(store.node, pending))
                program.launch_kernel()
            # The parts of an assembled array can be in several phases, all of them before its first reader.
            for node in (*phase.nodes, *(store.node for stores in phase.stores.values() for store in stores)):
                self.arrays[node] = pending[node]
        for node, destination in destinations:
            if not np.may_share_memory(self.get_view(node), destination):
                interpreter.copy_array(self.get_view(node), destination)
        return [self.get_view(node) for node in outputs]

    def compute_forward(self, output: Node, destination: np.ndarray, gradients: Sequence[Node]) -> None:
        """Write `output` to `destination`, and keep only the arrays from which `gradients` can be computed.

        Elementwise values are computed again then, which is faster than storing and loading them.
        """
        forward_nodes = list_ancestors([output], self.arrays)
        checkpoints = {node for node in forward_nodes if node.operation in _SAVED_OPERATIONS}
        checkpoints.update(_list_statistics(forward_nodes))
        # The gradient of a maximum looks for values equal to it, so they must not be rounded differently.
        checkpoints.update(find_base(node.inputs[0]) for node in forward_nodes if node.operation == "max")
        checkpoints.add(resolve_alias(output))
        saved_nodes = [node for node in list_ancestors(gradients, checkpoints) if node in checkpoints]
        self.compute_nodes(saved_nodes, [(output, destination)])
        needed_nodes = list_ancestors(gradients, self.arrays)
        self.arrays = {node: self.arrays[node] for node in needed_nodes if node in self.arrays}

    def _get_destination(self, node: Node, pending: dict[Node, np.ndarray]) -> np.ndarray:
        """Return the array to which `node` is written. Before its first part, any gaps are set to 0."""
        if node not in pending:
            pending[node] = kernels.allocate_array(node.shape, self.dtype)
        has_gaps = node.operation == "assemble" and sum(part.size for part in node.inputs) < node.size
        if has_gaps and node not in self._cleared_nodes:
            self._cleared_nodes.add(node)
            interpreter.copy_array(np.broadcast_to(np.zeros((), self.dtype), node.shape), pending[node])
        return pending[node]

    def _launch_own_kernel(self, node: Node, destination: np.ndarray) -> None:
        if node.operation == "matmul":
            a, b = map(self.get_view, node.inputs)
            interpreter.multiply_matrices(a, b, destination)
        else:
            assert self.random_stream, "only a layer can draw random numbers"
            interpreter.fill_uniform(destination, *self.random_stream, node.argument)

    def get_view(self, node: Node) -> np.ndarray:
        """Return a strided array for `node`, which is stored, a constant, or a view of one of those."""
        if node in self.arrays:
            return self.arrays[node]
        if node.operation == "constant":
            with np.errstate(over="ignore"):
                return node.argument.astype(self.dtype, order="C")
        source = self.get_view(node.inputs[0])
        match node.operation:
            case "broadcast":
                return np.broadcast_to(source, node.shape)
            case "transpose":
                return source.transpose(node.argument)
            case "slice":
                return source[_convert_region(node.argument)]
        try:
            return source.reshape(node.shape, copy=False)
        except ValueError:  # it merges axes that are not contiguous
            self.arrays[node] = interpreter.make_contiguous(source).reshape(node.shape)
            return self.arrays[node]


class _ProgramBuilder:
    """Translates the stores of one kernel into instructions.

    Until `launch_kernel` allocates registers, each instruction has a target of its own: an index into the
    operands or, if it is negative, a temporary.
    """

    def __init__(self, executor: Executor, schedule: Schedule, domain: Domain) -> None:
        self.executor = executor
        self.schedule = schedule
        self.domain = domain
        self.operands: list[Operand] = []
        self.instructions: list[Instruction] = []
        self.registers: dict[Node, int] = {}
        self.repeated_instructions: dict[tuple[str, tuple[int, ...], bool], int] = {}

    def add_store(self, store: Store, array: np.ndarray) -> None:
        """Compute `store.value` and write it to `array`, which belongs to `store.node`."""
        node = store.node
        role: Role = "output"
        if node.operation == "assemble":
            array = array[_convert_region(node.argument[store.part_index])]
        elif node is not store.value:
            role = "sum" if node.operation == "sum" else "max"
            array = np.broadcast_to(array, store.value.shape)
        is_per_row = self._is_per_row(store.value)
        product = self._find_product(store.value) if role == "sum" else None
        sources = [self._emit_node(value) for value in (product.inputs if product else [store.value])]
        target = self._add_operand(Operand(array, role, is_per_row))
        if product:
            self.instructions.append(Instruction(f"{product.operation}_add", target, (*sources, target)))
        else:
            self.instructions.append(interpreter.create_store(target, sources[0], role, is_per_row))

    def _is_per_row(self, node: Node) -> bool:
        return node.size != self.domain.size

    def _add_operand(self, operand: Operand) -> int:
        self.operands.append(operand)
        return len(self.operands) - 1

    def _is_computed(self, node: Node) -> bool:
        """Return whether the kernel computes `node`, instead of reading it from memory."""
        if node in self.executor.arrays:
            return False
        return node.operation in ELEMENTWISE_OPERATIONS or node in self.schedule.row_domains

    def _find_product(self, node: Node) -> Node | None:
        """Return `node` without aliases if it is a product that an addition can include."""
        node = resolve_alias(node, self.executor.arrays)
        is_product = node.operation in ("multiply", "chain") and self._is_computed(node)
        return node if is_product and node not in self.schedule.stored else None

    def _select_instruction(self, node: Node) -> tuple[str, list[Node]]:
        """Return the operation that computes `node`, and the nodes that it reads."""
        if node.operation in REDUCTIONS or node.operation in VIEWS:
            return f"row_{node.operation}", list(node.inputs)
        if node.operation == "add":
            for term, addend in (node.inputs[::-1], node.inputs):
                if product := self._find_product(term):
                    return f"{product.operation}_add", [*product.inputs, addend]
        return node.operation, list(node.inputs)

    def _emit_node(self, output: Node) -> int:
        """Append the instructions that `output` needs, depth first, and return its register."""
        arrays = self.executor.arrays
        pending = [output]
        while pending:
            node = resolve_alias(pending.pop(), arrays)
            if node in self.registers:
                continue
            if not self._is_computed(node):
                operand = Operand(self.executor.get_view(node), "input", self._is_per_row(node))
                self.registers[node] = self._add_operand(operand)
                continue
            operation, inputs = self._select_instruction(node)
            inputs = [resolve_alias(source, arrays) for source in inputs]
            missing_inputs = [source for source in inputs if source not in self.registers]
            if missing_inputs:
                pending += [node, *reversed(missing_inputs)]
            else:
                sources = tuple(self.registers[source] for source in inputs)
                self.registers[node] = self._add_instruction(operation, sources, self._is_per_row(node))
        return self.registers[resolve_alias(output, arrays)]

    def _add_instruction(self, operation: str, sources: tuple[int, ...], is_per_row: bool) -> int:
        """Return the temporary that holds the result. Nodes that differ only by aliases share one."""
        key = (operation, sources, is_per_row)
        if key not in self.repeated_instructions:
            self.repeated_instructions[key] = -1 - len(self.instructions)
            self.instructions.append(
                Instruction(operation, self.repeated_instructions[key], sources, is_per_row)
            )
        return self.repeated_instructions[key]

    def launch_kernel(self) -> None:
        instructions = _allocate_registers(_eliminate_copies(self.instructions), len(self.operands))
        interpreter.run_program(instructions, self.operands, self.domain.row_size)


def _eliminate_copies(instructions: list[Instruction]) -> list[Instruction]:
    """Make an instruction whose result is copied to an output write to that output directly."""
    # A row broadcast writes past the end of its block, which only a temporary has room for.
    temporaries = {
        entry.target for entry in instructions if entry.target < 0 and entry.operation != "row_broadcast"
    }
    renamed: dict[int, int] = {}
    remaining = []
    for instruction in instructions:
        source = instruction.sources[0]
        if instruction.operation == "copy" and source in temporaries and source not in renamed:
            renamed[source] = instruction.target
        else:
            remaining.append(instruction)
    return [_rename_registers(instruction, renamed) for instruction in remaining]


def _rename_registers(instruction: Instruction, names: Mapping[int, int]) -> Instruction:
    sources = tuple(names.get(source, source) for source in instruction.sources)
    return instruction._replace(target=names.get(instruction.target, instruction.target), sources=sources)


def _allocate_registers(instructions: list[Instruction], operand_count: int) -> list[Instruction]:
    """Give the temporaries registers after the operands', reusing each after its last read (linear scan)."""
    last_reads = {source: index for index, entry in enumerate(instructions) for source in entry.sources}
    registers: dict[int, int] = {}
    free_registers: list[int] = []
    register_count = operand_count
    for index, instruction in enumerate(instructions):
        released = [
            registers[source]
            for source in set(instruction.sources)
            if source < 0 and last_reads[source] == index
        ]
        if not instruction.operation.startswith("row_"):  # an elementwise operation can work in place
            free_registers += released
            released = []
        if instruction.target < 0:
            if not free_registers:
                free_registers.append(register_count)
                register_count += 1
            registers[instruction.target] = free_registers.pop()
        free_registers += released
    return [_rename_registers(instruction, registers) for instruction in instructions]

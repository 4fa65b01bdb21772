"""Convolution and its gradients: selects the depthwise, Winograd or direct algorithm from the shapes."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from minidl.kernels import winograd
from minidl.kernels.columns import Window
from minidl.kernels.dispatch import get_settings, load_kernel_module
from minidl.kernels.fusion import Epilogue, Prologue
from minidl.kernels.memory import allocate_array
from minidl.kernels.packing import pack_weights, reduce_weight_gradient
from minidl.kernels.polyphase import get_polyphase_window, merge_phases, to_polyphase_weights
from minidl.kernels.recording import is_recording_inference
from minidl.kernels.winograd import WinogradPlan

if TYPE_CHECKING:
    from minidl.kernels.compiled_modules import OperatorsModule

# Each algorithm packs the weights in its own way, at up to seven times their size, and inference caches each
# packed copy. To limit the copies of large weights, their algorithm is chosen for one of two batch sizes.
LARGE_WEIGHT_COUNT = 1 << 18
TYPICAL_BATCH_SIZE = 4
# Writing and summing one value of a partial weight gradient costs as much as reading so many image values.
PARTIAL_GRADIENT_COST = 4
# A polyphase input gradient takes two more passes than Winograd's cost model counts, and cannot skip zeros.
POLYPHASE_COST_FACTOR = 1.9


@dataclass(frozen=True)
class Convolution:
    """A convolution of images (N, H, W, C) with weights (filter_y, filter_x, C / groups, filters)."""

    window: Window
    filters: int
    groups: int
    dtype: np.dtype

    def forward(self, x: Prologue, weights: np.ndarray, epilogue: Epilogue) -> None:
        """Write the output, (N, output H, output W, filters), through `epilogue`."""
        batch_size = len(x.values)
        if self._is_depthwise:
            self._module.DepthwiseConv(
                self.window, batch_size, (1, 1), False, x, weights, epilogue, None
            ).launch()
            return
        plan = self._plan_winograd(batch_size, flipped=False, pass_count=1)
        if plan:
            plan.launch(x, weights, epilogue, None, None)
            return
        packed = pack_weights(weights, 1, self.groups, transposed=False)
        self._module.DirectConvForward(
            self.window, batch_size, self.filters, self.groups, x, packed, epilogue
        ).launch()

    def backward(
        self,
        x: Prologue | None,
        dy: Prologue,
        weights: np.ndarray,
        grad: np.ndarray | None,
        epilogue: Epilogue | None,
    ) -> None:
        """Fill the weight gradient `grad`, and write the input gradient through `epilogue`.

        Either may be None. Only `grad` needs `x`.
        """
        if grad is None:
            x = None
        if self._is_depthwise:
            stride = (self.window.stride_y, self.window.stride_x)
            kernel = self._module.DepthwiseConv(
                self._backward_window, len(dy.values), stride, True, dy, weights, epilogue, x
            )
            reduce_weight_gradient(kernel.launch(), grad)
        elif not self._try_winograd_backward(x, dy, weights, grad, epilogue):
            self._run_direct_backward(x, dy, weights, grad, epilogue)

    def select_winograd_plan(
        self, candidates: list[WinogradPlan], batch_size: int, pass_count: int
    ) -> WinogradPlan | None:
        """Return the cheapest of `candidates`, or None if the direct algorithm is cheaper."""
        if not candidates:
            return None
        if is_recording_inference() and self._weight_count > LARGE_WEIGHT_COUNT:
            batch_size = TYPICAL_BATCH_SIZE if batch_size > 1 else 1
        workload = (batch_size, self._module.lane_count, pass_count)
        best = min(candidates, key=lambda plan: plan.estimate_cycles(*workload))
        direct_cycles = winograd.estimate_direct_cycles(
            self.window, self.filters, self.groups, *workload, best.flipped
        )
        return best if best.estimate_cycles(*workload) < direct_cycles else None

    def is_polyphase_cheaper(self, plan: WinogradPlan, batch_size: int) -> bool:
        """Return whether the polyphase input gradient by `plan` is cheaper than the direct algorithm's."""
        workload = (batch_size, self._module.lane_count, 1)
        direct_cycles = winograd.estimate_direct_cycles(self.window, self.filters, 1, *workload, True)
        return POLYPHASE_COST_FACTOR * plan.estimate_cycles(*workload) < direct_cycles

    def _try_winograd_backward(
        self,
        x: Prologue | None,
        dy: Prologue,
        weights: np.ndarray,
        grad: np.ndarray | None,
        epilogue: Epilogue | None,
    ) -> bool:
        """Run `backward` if Winograd's algorithm is the cheapest for it. Returns whether it ran."""
        batch_size = len(dy.values)
        if epilogue:
            plan = (
                self._plan_fused_winograd(batch_size)
                if x
                else self._plan_winograd(batch_size, flipped=True, pass_count=1)
            )
            if plan:
                plan.launch(dy, weights, epilogue, x, grad)
                return True
            if self._try_polyphase_input_gradient(dy, weights, epilogue):
                if x:
                    self.backward(x, dy, weights, grad, None)
                return True
        if x:
            plan = self._plan_winograd(batch_size, flipped=False, pass_count=1)
            if plan:
                plan.launch(x, weights, None, dy, grad)
                if epilogue:
                    self.backward(None, dy, weights, None, epilogue)
                return True
        return False

    def _try_polyphase_input_gradient(self, dy: Prologue, weights: np.ndarray, epilogue: Epilogue) -> bool:
        """Write a strided convolution's input gradient if Winograd's algorithm is the cheapest for it.

        Returns whether it did.
        """
        window = self.window
        is_strided = window.stride_y * window.stride_x > 1
        if not is_strided or self.groups > 1 or window.dilation_y * window.dilation_x > 1:
            return False
        batch_size = len(dy.values)
        polyphase = replace(self, window=get_polyphase_window(window))
        plan = polyphase._plan_winograd(batch_size, flipped=True, pass_count=1)
        if not plan or not self.is_polyphase_cheaper(plan, batch_size):
            return False
        block_count = plan.window.out_height * plan.window.out_width
        blocks = allocate_array((batch_size, block_count, plan.output_channels), self.dtype)
        plan.launch(dy, to_polyphase_weights(weights, window), Epilogue(blocks), None, None)
        merge_phases(blocks, window, epilogue)
        return True

    def _run_direct_backward(
        self,
        x: Prologue | None,
        dy: Prologue,
        weights: np.ndarray,
        grad: np.ndarray | None,
        epilogue: Epilogue | None,
    ) -> None:
        """Run `backward` with the direct algorithm."""
        batch_size = len(dy.values)
        partition_count = self._choose_gradient_partitions(batch_size) if x else 1
        if epilogue and partition_count > 1:  # a partitioned kernel computes only the weight gradient
            self.backward(None, dy, weights, None, epilogue)
            epilogue = None
        matrix_count = self.window.filter_y * self.window.filter_x if self.groups > 1 else 1
        packed = pack_weights(weights, matrix_count, self.groups, transposed=True) if epilogue else None
        kernel = self._module.DirectConvBackward(
            self.window, batch_size, self.filters, self.groups, x, dy, packed, epilogue, grad, partition_count
        )
        reduce_weight_gradient(kernel.launch(), grad)

    def _choose_gradient_partitions(self, batch_size: int) -> int:
        """Return how many threads should share one partial copy of the weight gradient.

        Every copy must be written and summed, but threads that share a copy must each read all of its pixels.
        The total cost is lowest where the two costs are equal.
        """
        window = self.window
        thread_count = get_settings().threads
        input_size = window.height * window.width * window.channels
        output_size = window.out_height * window.out_width * self.filters
        image_cost = batch_size * (input_size + output_size)
        gradient_cost = PARTIAL_GRADIENT_COST * thread_count * self._weight_count
        return max(1, min(thread_count, math.isqrt(gradient_cost // image_cost)))

    def _plan_winograd(self, batch_size: int, flipped: bool, pass_count: int) -> WinogradPlan | None:
        """Return the best plan for the forward convolution or, if `flipped`, for the input gradient."""
        if not flipped:
            candidates = winograd.list_plans(self.window, self.filters, self.groups, flipped)
        elif self._has_backward_window and self.window.stride_y == self.window.stride_x == 1:
            candidates = winograd.list_plans(
                self._backward_window, self.window.channels, self.groups, flipped
            )
        else:
            return None
        return self.select_winograd_plan(candidates, batch_size, pass_count)

    def _plan_fused_winograd(self, batch_size: int) -> WinogradPlan | None:
        """Return one plan for both gradients, or None if two separate plans are cheaper.

        The fused plan's tiles cover the input, which may be much larger than the output.
        """
        lane_count = self._module.lane_count
        fused = self._plan_winograd(batch_size, flipped=True, pass_count=2)
        separate = [self._plan_winograd(batch_size, flipped, pass_count=1) for flipped in (False, True)]
        separate_cycles = sum(
            plan.estimate_cycles(batch_size, lane_count, 1) if plan else math.inf for plan in separate
        )
        if fused and fused.estimate_cycles(batch_size, lane_count, 2) <= separate_cycles:
            return fused
        return None

    @property
    def _weight_count(self) -> int:
        window = self.window
        return window.filter_y * window.filter_x * window.channels * self.filters // self.groups

    @property
    def _module(self) -> OperatorsModule:
        return load_kernel_module("operators", self.dtype)

    @property
    def _backward_window(self) -> Window:
        """The input gradient is this convolution of dy, dilated by the stride, with flipped filters."""
        window = self.window
        return window._replace(
            height=window.out_height,
            width=window.out_width,
            channels=self.filters,
            out_height=window.height,
            out_width=window.width,
            stride_y=1,
            stride_x=1,
            pad_y=(window.filter_y - 1) * window.dilation_y - window.pad_y,
            pad_x=(window.filter_x - 1) * window.dilation_x - window.pad_x,
        )

    @property
    def _has_backward_window(self) -> bool:
        """Whether `_backward_window` is valid: the kernels do not support negative padding."""
        window = self._backward_window
        return min(window.pad_y, window.pad_x) >= 0

    @property
    def _is_depthwise(self) -> bool:
        return 1 < self.groups == self.window.channels == self.filters and self._has_backward_window

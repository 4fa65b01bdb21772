"""Types of the compiled modules that `load_kernel_module` returns: one class for each pyx/*/NAME.pyx.

Arrays are C-contiguous and have the module's dtype unless stated otherwise. Images are (N, H, W, C). A
constructor raises ValueError for an array of the wrong size or dtype.
"""

from collections.abc import Callable, Sequence
from typing import Self

from numpy import ndarray

from minidl.kernels.attention import AttentionOptions, Projection
from minidl.kernels.bilinear import ResamplingPlan
from minidl.kernels.columns import Window
from minidl.kernels.fusion import Epilogue, Prologue
from minidl.kernels.histogram import LookupTables
from minidl.kernels.interpreter import Operand
from minidl.kernels.lrn import BlockLayout
from minidl.kernels.recurrent import Recurrence, RecurrentParameters
from minidl.kernels.runtime import Kernel
from minidl.kernels.training import PointwiseLossName, UpdateRule
from minidl.kernels.winograd import WinogradAxis, WinogradPlan

class WeightGradientKernel(Kernel):
    """A convolution kernel that leaves per-thread sums of the weight gradient. Exists only for typing."""

    partials: ndarray | None
    """(copies, weight count), for `reduce_weight_gradient`; `weight_grad` itself if there is one copy."""

class ReductionKernel(Kernel):
    """A kernel whose launch leaves a float64 sum in `total`."""

    total: float

class LossKernel(ReductionKernel):
    """A loss whose mean is `total / get_weight()`."""

    weight_kernel: ReductionKernel | None
    """Sums the weights of the labels, and must be launched first. None if all labels count equally."""

    def get_weight(self) -> float: ...

class OperatorsModule:
    """The kernels that read through a Prologue or write through an Epilogue."""

    lane_count: int

    def get_packed_size(self, depth: int, columns: int) -> int:
        """Return the number of values in a packed (depth, columns) matrix."""

    class FusedCopy(Kernel):
        """Passes the values of `prologue`, (..., C), through `epilogue`."""

        def __init__(self, prologue: Prologue, epilogue: Epilogue) -> None: ...

    class BatchNormCoefficients(Kernel):
        """Fills `coefficients` (4, C) with scale, shift, mean and inverse standard deviation.

        With `sums`, float64 (2, C) over `count` values, it uses the batch statistics and updates the running
        ones. The other arrays are (C,).
        """

        def __init__(
            self,
            sums: ndarray | None,
            count: int,
            weight: ndarray,
            bias: ndarray,
            input_bias: ndarray | None,
            running_mean: ndarray,
            running_var: ndarray,
            eps: float,
            momentum: float,
            coefficients: ndarray,
        ) -> None: ...

    class BatchNormBackward(Kernel):
        """Fills three gradients (C,) and `dx_coefficients` (2, C) from the sums of dy and dy * (x - mean)."""

        def __init__(
            self,
            sums: ndarray | None,
            count: int,
            coefficients: ndarray,
            weight_grad: ndarray | None,
            bias_grad: ndarray | None,
            input_bias_grad: ndarray | None,
            dx_coefficients: ndarray | None,
        ) -> None: ...

    class BiasGradient(Kernel):
        """Rounds the first row of `sums`, float64 (2, C), into `grad` (C,)."""

        def __init__(self, sums: ndarray, grad: ndarray) -> None: ...

    class LayerNorm(Kernel):
        """Writes the layer norm of `x` (..., C) through `epilogue` or, given `dy`, the gradient of x."""

        def __init__(
            self,
            x: ndarray,
            dy: ndarray | None,
            epilogue: Epilogue | None,
            weight: ndarray,
            bias: ndarray | None,
            eps: float,
            weight_grad: ndarray | None = None,
            bias_grad: ndarray | None = None,
        ) -> None: ...

    class PoolForward(Kernel):
        """Max or average pooling. `argmax`, of the output's shape, receives each maximum's window index."""

        def __init__(
            self,
            window: Window,
            batch_size: int,
            is_max: bool,
            x: Prologue,
            epilogue: Epilogue,
            argmax: ndarray | None,
        ) -> None: ...

    class PoolBackward(Kernel):
        """The input gradient of PoolForward. Max pooling requires `argmax`."""

        def __init__(
            self,
            window: Window,
            batch_size: int,
            is_max: bool,
            dy: Prologue,
            epilogue: Epilogue,
            argmax: ndarray | None,
        ) -> None: ...

    class Transpose(Kernel):
        """Copies `source` (N, rows, columns) to `target` (N, columns, rows)."""

        def __init__(self, source: ndarray, target: ndarray) -> None: ...

    class PackWeights(Kernel):
        """Packs `weights` (matrices, rows, groups, columns) into `packed` (matrices, groups, packed size)."""

        def __init__(self, weights: ndarray, transposed: bool, packed: ndarray) -> None: ...

    class SumPartials(Kernel):
        """Sums `partials` (copies, total.size) over its first axis into `total`."""

        def __init__(self, partials: ndarray, total: ndarray) -> None: ...

    class Dense(Kernel):
        """Writes `x` (rows, depth) times `weights`, or their transpose, through `epilogue`.

        `packed` may hold the matrix already packed. `lengths`, int32 (N,), marks padded rows to skip.
        """

        def __init__(
            self,
            x: ndarray,
            weights: ndarray,
            transposed: bool,
            packed: ndarray | None,
            lengths: ndarray | None,
            epilogue: Epilogue,
        ) -> None: ...

    def get_quantized_shape(self, depth: int, columns: int, bits: int) -> tuple[int, int, int]:
        """Return the shape of a (depth, columns) matrix once QuantizeWeights has packed it."""

    class QuantizeWeights(Kernel):
        """Quantizes `weights` (depth, columns) to `bits` bits, into the int32 array `packed`."""

        def __init__(self, weights: ndarray, bits: int, packed: ndarray) -> None: ...

    class IntegerProduct(Kernel):
        """Writes `x`, or its im2col matrix for `window`, times the `packed` matrix through `epilogue`."""

        def __init__(
            self,
            x: Prologue,
            window: Window | None,
            depth: int,
            columns: int,
            packed: ndarray,
            bits: int,
            lengths: ndarray | None,
            epilogue: Epilogue,
        ) -> None: ...

    class DenseWeightGradient(Kernel):
        """Fills each matrix of `partials` (copies, inputs, outputs) with x.T @ dy over its range of rows."""

        def __init__(
            self, x: ndarray, dy: ndarray, lengths: ndarray | None, partials: ndarray, splits_rows: bool
        ) -> None: ...

    class DirectConvForward(Kernel):
        """Convolution as an implicit GEMM, with weights from PackWeights."""

        def __init__(
            self,
            window: Window,
            batch_size: int,
            filters: int,
            groups: int,
            x: Prologue,
            packed: ndarray,
            epilogue: Epilogue,
        ) -> None: ...

    class DirectConvBackward(WeightGradientKernel):
        """The input gradient, given `epilogue` and transposed `packed`; the weight gradient, given `x`."""

        def __init__(
            self,
            window: Window,
            batch_size: int,
            filters: int,
            groups: int,
            x: Prologue | None,
            dy: Prologue,
            packed: ndarray | None,
            epilogue: Epilogue | None,
            weight_grad: ndarray | None,
            max_partitions: int,
        ) -> None: ...

    class DepthwiseConv(WeightGradientKernel):
        """Convolves `source` with `weights` (filter_y, filter_x, 1, C) into `epilogue`.

        For the backward pass, `source` is dy, `input_dilation` is the stride and `grad_operand` is x.
        """

        def __init__(
            self,
            window: Window,
            batch_size: int,
            input_dilation: tuple[int, int],
            flipped: bool,
            source: Prologue,
            weights: ndarray,
            epilogue: Epilogue | None,
            grad_operand: Prologue | None,
        ) -> None: ...

    class GatherRows(Kernel):
        """target[i] = source[row_indices[i]], or zeros for a negative index. The indices are np.intp."""

        def __init__(self, source: ndarray, row_indices: ndarray, target: ndarray) -> None: ...

    class WinogradFilterTransform(Kernel):
        """Transforms `weights` (taps, rows, groups, columns) to `packed` (positions, groups, packed size)."""

        def __init__(
            self, weights: ndarray, flipped: bool, y: WinogradAxis, x: WinogradAxis, packed: ndarray
        ) -> None: ...

    class WinogradConv(WeightGradientKernel):
        """Convolves `source` into `epilogue`; correlates it with `grad_operand` for the weight gradient."""

        def __init__(
            self,
            plan: WinogradPlan,
            *,
            source: Prologue,
            packed: ndarray | None,
            epilogue: Epilogue | None,
            grad_operand: Prologue | None,
            weight_grad: ndarray | None,
        ) -> None: ...

class AttentionModule:
    """Scaled dot-product attention. See minidl.kernels.attention for the shapes."""

    class AttentionForward(Kernel):
        def __init__(
            self, queries: Projection, keys: Projection, options: AttentionOptions, out: ndarray
        ) -> None: ...

    integer_head_multiple: int
    """IntegerAttentionForward takes only head sizes that are multiples of this."""

    class IntegerAttentionForward(Kernel):
        """Computes both products in int8, for samples that are long enough. It has no causal mask."""

        def __init__(
            self, queries: Projection, keys: Projection, options: AttentionOptions, out: ndarray
        ) -> None: ...

    class AttentionDecodeStep(Kernel):
        def __init__(
            self,
            qkv: Projection,
            kv_cache: Projection,
            position: ndarray,
            options: AttentionOptions,
            out: ndarray,
        ) -> None: ...

    class AttentionBackward(Kernel):
        def __init__(
            self,
            queries: Projection,
            keys: Projection,
            options: AttentionOptions,
            dy: ndarray,
            query_grad: ndarray,
            key_grad: ndarray,
        ) -> None: ...

    class RotateHeads(Kernel):
        def __init__(
            self, x: ndarray, table: ndarray, head_count: int, position: ndarray | None, inverse: bool
        ) -> None: ...

class RecurrentModule:
    """LSTM and GRU. `x` is (N, length, C) or int32 tokens (N, length). `parameters` hold packed weights."""

    def get_saved_stride(self, is_lstm: bool, hidden_size: int) -> int:
        """Return the last dimension of `saved`, which is (directions, N, length, stride)."""

    class RecurrentForward(Kernel):
        """Fills `y`, and `saved` if given. `decode_state` (directions, N, 2, hidden) is read and updated."""

        def __init__(
            self,
            recurrence: Recurrence,
            *,
            x: ndarray,
            lengths: ndarray | None,
            parameters: Sequence[RecurrentParameters],
            y: ndarray,
            saved: ndarray | None,
            decode_state: ndarray | None,
        ) -> None: ...

    class RecurrentBackward(Kernel):
        """Fills `dx` (directions, N, length, C) and the arrays of `allocate_partials(direction, copies)`."""

        def __init__(
            self,
            recurrence: Recurrence,
            *,
            x: ndarray,
            lengths: ndarray | None,
            parameters: Sequence[RecurrentParameters],
            saved: ndarray,
            dy: ndarray,
            dx: ndarray | None,
            allocate_partials: Callable[[int, int], Sequence[ndarray]] | None,
        ) -> None: ...

class ElementwiseModule:
    """The memory-bound layers. A kernel that is given `dy` writes the gradient of `x` to `out`."""

    class Dropout(Kernel):
        """y = dropout(x), both (N, ...). `counters` is int64: seed, step and the first sample's index."""

        def __init__(
            self, x: ndarray, y: ndarray, rate: float, counters: ndarray, layer_index: int
        ) -> None: ...

    class ChannelKernel(Kernel):
        """Works along the last axis of `x` (..., C)."""

        def __init__(self, x: ndarray, dy: ndarray | None, out: ndarray) -> None: ...

    class Softmax(ChannelKernel): ...
    class Maxout(ChannelKernel): ...

    class CopyRegion(Kernel):
        """target[n, top + y, left + x] = source[n, y, x] where both exist; the rest of `target` becomes 0."""

        def __init__(self, source: ndarray, target: ndarray, top: int, left: int) -> None: ...

    class RegionPool(Kernel):
        """Pools `regions`, np.intp (count, 6), of images `x` into `out` (N, count * C)."""

        def __init__(
            self, x: ndarray, dy: ndarray | None, out: ndarray, regions: ndarray, is_max: bool
        ) -> None: ...

    class Embedding(Kernel):
        """out[i] = table[tokens[i]], or zeros for a token out of range. `tokens` is int32."""

        def __init__(self, tokens: ndarray, table: ndarray, out: ndarray) -> None: ...

    class SparseProduct(Kernel):
        """out = A @ x, where A has values[k] at (rows[k], columns[k]). The indices are int32."""

        def __init__(
            self, rows: ndarray, columns: ndarray, values: ndarray, x: ndarray, out: ndarray
        ) -> None: ...

    class CountNgrams(Kernel):
        """Fills int32 `hashes` and `counts`, both (N, length * max_order), from `tokens` (N, length)."""

        def __init__(self, tokens: ndarray, max_order: int, hashes: ndarray, counts: ndarray) -> None: ...

    class WeighNgrams(Kernel):
        """Turns the hashes and counts of `CountNgrams` into indices and TF-IDF weights, in place."""

        def __init__(self, indices: ndarray, weights: ndarray, vocabulary: ndarray) -> None: ...

    class EmbeddingBag(Kernel):
        """out = X @ source, or X.T @ source if `is_backward`, for the sparse X of `WeighNgrams`."""

        def __init__(
            self, indices: ndarray, weights: ndarray, source: ndarray, is_backward: bool, out: ndarray
        ) -> None: ...

    class EmbeddingBackward(Kernel):
        """Fills `grad` (vocabulary, C) from `dy` (*tokens.shape, C)."""

        def __init__(self, tokens: ndarray, dy: ndarray, grad: ndarray) -> None: ...

    class ZeroPadding(Kernel):
        """Copies `x` (N, length, C) to `out`, with zeros from position `lengths[n]` on."""

        def __init__(self, x: ndarray, lengths: ndarray, out: ndarray) -> None: ...

    class SequencePool(Kernel):
        """The mean or maximum of `x` (N, length, C) over its first `lengths[n]` positions."""

        def __init__(
            self, x: ndarray, lengths: ndarray, is_max: bool, dy: ndarray | None, out: ndarray
        ) -> None: ...

class TrainingModule:
    """Losses and optimizer steps. Labels are given as floats, and a negative label is ignored."""

    class Ctc(ReductionKernel):
        def __init__(
            self,
            logits: ndarray,
            labels: ndarray,
            lengths: ndarray | None,
            gradient: ndarray | None,
            blank: int,
        ) -> None: ...

    class CrossEntropy(LossKernel):
        """Softmax cross-entropy of `output` (..., class_count) with `labels` (...)."""

        def __init__(
            self,
            output: ndarray,
            labels: ndarray,
            gradient: ndarray | None,
            class_count: int,
            class_weights: ndarray | None,
            smoothing: float,
        ) -> None: ...

    class Dice(LossKernel):
        """The soft Dice loss of each sample of `output` (N, ..., class_count)."""

        def __init__(
            self,
            output: ndarray,
            labels: ndarray,
            gradient: ndarray | None,
            class_count: int,
            include_background: bool,
            smooth: float,
        ) -> None: ...

    class PointwiseLoss(LossKernel):
        """An elementwise loss. `parameter` is Huber's delta, the positive weight or the quantile."""

        def __init__(
            self,
            output: ndarray,
            targets: ndarray,
            gradient: ndarray | None,
            name: PointwiseLossName,
            parameter: float = 0,
        ) -> None: ...

    class OptimizerStep(Kernel):
        """Updates the flat `values` in place when called. A moment that `rule` does not use is None."""

        def __init__(
            self,
            rule: UpdateRule,
            values: ndarray,
            grads: ndarray,
            first_moments: ndarray | None,
            second_moments: ndarray | None,
            weight_decay: float,
            beta1: float,
            beta2: float,
            eps: float,
        ) -> None: ...
        def __call__(self, learning_rate: float, step_count: float) -> None: ...

    class GradientClamp(ReductionKernel):
        """When called, clamps `grads` to `max_value`, scales them, and sums their squares into `total`."""

        def __init__(self, grads: ndarray, max_value: float) -> None: ...
        def __call__(self, scale: float) -> Self: ...

class BilinearModule:
    lane_count: int

    class Resample(Kernel):
        """Resamples `source` (planes, H, W, C) into `target` (planes, output H, output W, C)."""

        def __init__(self, source: ndarray, target: ndarray, plan: ResamplingPlan) -> None: ...

class WarpModule:
    class Warp(Kernel):
        """out[i] = warp(images[indices[i]], augmentations[i]) * gain * scale + bias * center.

        `images` is uint8 or float32, `augmentations` is float64 (count, 11), and `scale` and `center` are
        (W * C,).
        """

        def __init__(
            self,
            images: ndarray,
            indices: ndarray,
            augmentations: ndarray,
            scale: ndarray,
            center: ndarray,
            out: ndarray,
            nearest: bool,
        ) -> None: ...

class Im2ColModule:
    class Im2Col(Kernel):
        """Fills `columns` from `images` or, with `to_image`, the reverse. `window` is a Window's fields."""

        def __init__(
            self,
            images: ndarray,
            columns: ndarray,
            window: tuple[int, ...],
            channels_last: bool,
            to_image: bool,
        ) -> None: ...

class InterpreterModule:
    OPCODE_NAMES: tuple[str, ...]

    class Interpreter(Kernel):
        """Runs `instructions`, int32 (count, 6), on strided `operands` of one shape."""

        def __init__(self, instructions: ndarray, operands: Sequence[Operand], column_axis: int) -> None: ...

    class BatchedGemm(Kernel):
        """c = a @ b for three-dimensional arrays. `a` may have any strides, and `b` may be transposed."""

        def __init__(self, a: ndarray, b: ndarray, c: ndarray) -> None: ...

    class ConvertToFloat64(Kernel):
        """Copies `source` to the float64 `target`."""

        def __init__(self, source: ndarray, target: ndarray) -> None: ...

    class Uniform(Kernel):
        """Fills `values` (N, ...) from U(0, 1)."""

        def __init__(self, values: ndarray, counters: ndarray, layer_index: int, draw_index: int) -> None: ...

class LrnModule:
    class LocalResponseNorm(Kernel):
        """result = x * (k + factor * window sum of x ** 2) ** -beta or, given `dy`, the gradient of x."""

        def __init__(
            self,
            x: ndarray,
            dy: ndarray | None,
            result: ndarray,
            layout: BlockLayout,
            factor: float,
            beta: float,
            k: float,
        ) -> None: ...

class RandomFiltersModule:
    class RandomFilterFeatures(Kernel):
        """Fills `out` (N, banks, 5, filters) from `x` (N, length, C). See minidl.kernels.random_filters."""

        def __init__(
            self,
            x: ndarray,
            banks: ndarray,
            weights: ndarray,
            biases: ndarray,
            position_weights: ndarray,
            out: ndarray,
        ) -> None: ...

class EncodingModule:
    class EncodeTable(Kernel):
        """Encodes `raw`, float64 (rows, columns), into `out` (rows, features). See kernels.encoding."""

        def __init__(
            self,
            raw: ndarray,
            columns: ndarray,
            bins: ndarray,
            codes: ndarray,
            code_features: ndarray,
            periods: ndarray,
            out: ndarray,
        ) -> None: ...

    class ResizeSignals(Kernel):
        """Resamples `values` (N, steps, C) into out[:, :, first_channel : first_channel + C].

        Both are float32 or both float64. `padding` is float64, with one value per channel of `out`.
        """

        def __init__(
            self, values: ndarray, stretch: bool, padding: ndarray, out: ndarray, first_channel: int
        ) -> None: ...

class HistogramModule:
    class BinLookup:
        """The C view of the lookup tables for one set of edges."""

        def __init__(self, tables: LookupTables) -> None: ...

    class HistogramCount(Kernel):
        """Counts `x`, which may have any shape and strides."""

        counts: ndarray
        statistics: tuple[float, float, float, float]
        """Minimum, maximum, sum and sum of squares."""

        def __init__(self, x: ndarray, lookup: HistogramModule.BinLookup) -> None: ...

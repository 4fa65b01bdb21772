"""Matrix products: `fc` where one factor is a constant, and a formula otherwise."""

import numpy as np

from minidl.onnx.importing.arithmetic import add_values, multiply_values
from minidl.onnx.importing.draft import DraftLayer, Value, View, make_indices
from minidl.onnx.importing.layout import Layout, arrange_rows, expand_rank
from minidl.onnx.importing.operator import Operator, register_rule


def multiply_by_matrix(x: View, matrix: np.ndarray, weight_source: str = "", is_frozen: bool = False) -> View:
    """Return x @ matrix, for a constant `matrix` (features, size)."""
    feature_count, size = matrix.shape
    if feature_count != x.shape[-1]:
        raise ValueError(f"cannot multiply the shapes {x.shape} and {matrix.shape}")
    shape = (*x.shape[:-1], size)
    options: dict[str, object] = {"size": size} | ({"frozen": True} if is_frozen else {})
    weight = matrix.T
    if x.size == feature_count and x.is_permutation():
        # `fc` flattens its input itself, and stores its weight in channel, row, column order.
        source = x.layer
        stored_order = np.moveaxis(source.get_indices(), -1, 0).ravel()
        columns = np.argsort(x.indices.ravel())[stored_order]
        if (np.diff(columns) != 1).any():
            weight = weight[:, columns]
        layer = DraftLayer("fc", [source], (size,), options, {"weight": weight}, weight_source=weight_source)
        return View(layer, make_indices(shape))
    layout, source = arrange_rows(x, -1)
    if len(source.shape) > 1:
        options["flatten"] = False
    layer = DraftLayer("fc", [source], (*source.shape[:-1], size), options, {"weight": weight})
    layer.weight_source = weight_source
    return layout.make_view(layer, shape)


def multiply_matrices(a: Value, b: Value, weight_source: str = "") -> View:
    """Return a @ b as NumPy defines it. At least one is a View."""
    if b.ndim == 1 or a.ndim == 1:
        product = multiply_matrices(expand_rank(a, 2), b.reshape(-1, 1) if b.ndim == 1 else b, weight_source)
        return View(product.layer, product.indices.squeeze((-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1)))
    rank = max(a.ndim, b.ndim)
    a, b = expand_rank(a, rank), expand_rank(b, rank)
    if isinstance(a, np.ndarray) and set(a.shape[:-2]) <= {1}:
        return multiply_matrices(b.swapaxes(-1, -2), a.swapaxes(-1, -2), weight_source).swapaxes(-1, -2)
    if isinstance(a, View) and isinstance(b, np.ndarray) and set(b.shape[:-2]) <= {1}:
        matrix = b.reshape(b.shape[-2:])
        # A matrix that is computed, such as that of a resize, is no parameter.
        is_identity = not weight_source and np.array_equal(matrix, np.eye(len(matrix), dtype=bool))
        return a if is_identity else multiply_by_matrix(a, matrix, weight_source, not weight_source)
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    layout = Layout(list(range(rank)), [axis for axis in range(rank) if shape[axis] > 1 or axis >= rank - 2])
    inputs = layout.make_layers([a, b])
    layer = DraftLayer("expression", inputs, layout.get_sample_shape(shape), {"formula": "{0} @ {1}"})
    return layout.make_view(layer, shape)


@register_rule("Gemm")
def convert_gemm(operator: Operator) -> View:
    a, b = operator.inputs[:2]
    addend = operator.inputs[2] if len(operator.inputs) > 2 else None
    a = a.swapaxes(0, 1) if operator.get_option("transA") else a
    b = b.swapaxes(0, 1) if operator.get_option("transB") else b
    result = multiply_matrices(a, b, operator.get_initializer_name(0) or operator.get_initializer_name(1))
    alpha, beta = (np.array(operator.get_option(name, 1), np.float32) for name in ("alpha", "beta"))
    if alpha != 1:
        result = multiply_values(result, alpha)
    if addend is None:
        return result
    return add_values(
        result, addend * beta if isinstance(addend, np.ndarray) else multiply_values(addend, beta)
    )


@register_rule("Einsum")
def convert_einsum(operator: Operator) -> View:
    """Convert a product of two tensors to a matrix product of their transposes."""
    equation = operator.get_option("equation").replace(" ", "")
    input_text, _, output = equation.partition("->")
    terms = input_text.split(",")
    if len(terms) != 2 or "->" not in equation:
        raise ValueError(f"the equation is {equation!r:.60}, expected two inputs and an explicit output")
    spare_letters = "".join(map(chr, range(0x100, 0x140)))
    ranks = [value.ndim - len(term) + 3 for term, value in zip(terms, operator.inputs, strict=True)]
    ranks = [rank if "..." in term else 0 for term, rank in zip(terms, ranks, strict=True)]
    left, right, output = (
        term.replace("...", spare_letters[:rank][::-1])
        for term, rank in zip([*terms, output], [*ranks, max(ranks)], strict=True)
    )
    shared = [letter for letter in output if letter in left and letter in right]
    rows = [letter for letter in left if letter not in right]
    columns = [letter for letter in right if letter not in left]
    summed = [letter for letter in left if letter in right and letter not in output]
    sizes = dict(zip(left + right, operator.inputs[0].shape + operator.inputs[1].shape, strict=True))

    def arrange_factor(value: Value, term: str, first: list[str], second: list[str]) -> Value:
        transposed = value.transpose(*map(term.index, shared + first + second))
        first_size = int(np.prod([sizes[letter] for letter in first]))
        return transposed.reshape(*transposed.shape[: len(shared)], first_size, -1)

    product = multiply_matrices(
        arrange_factor(operator.inputs[0], left, rows, summed),
        arrange_factor(operator.inputs[1], right, summed, columns),
        operator.get_initializer_name(0) or operator.get_initializer_name(1),
    )
    letters = shared + rows + columns
    return product.reshape(*(sizes[letter] for letter in letters)).transpose(*map(letters.index, output))

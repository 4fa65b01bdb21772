"""Each import rule, against ONNX Runtime."""

import math

import numpy as np
import pytest
from support.onnx_import import assert_close, assert_same_function, import_file, run_graph, save_graph

IMAGE = (2, 4, 7, 6)
SCALARS = {"half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "zero": 0.0, "six": 6.0, "root": math.sqrt(2)}
CENTER = "m = ReduceMean(x, last) d = Sub(x, m) "


def check_graph(tmp_path, shape, body, is_channels_first=True, opset=18, **constants):
    path = save_graph(tmp_path / "m.onnx", ("N", *shape[1:]), body, opset, **constants)
    model, types = import_file(path)
    assert_same_function(model, path, shape, is_channels_first)
    return model, types


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)", "gelu"),
        ("h = Mul(half, x) a = Div(x, root) b = Erf(a) c = Add(one, b) y = Mul(c, h)", "gelu"),
        ("a = Add(x, three) b = Clip(a, zero, six) c = Mul(x, b) y = Div(c, six)", "hard_swish"),
        ("a = HardSigmoid<alpha=0.16666667>(x) y = Mul(a, x)", "hard_swish"),
        ("a = Neg(x) b = Exp(a) c = Add(b, one) y = Div(x, c)", "silu"),
        ("a = Softplus(x) b = Tanh(a) y = Mul(x, b)", "mish"),
        ("a = Max(x, zero) y = Min(a, six)", "relu6"),
        ("a = Greater(x, zero) b = Mul(x, half) y = Where(a, x, b)", "leaky_relu"),
        ("y = Elu<alpha=0.5>(x)", "elu"),
        ("y = HardSigmoid(x)", "expression"),
        ("y = Clip(x, zero, three)", "expression"),
        ("a = Sin(x) b = Abs(a) c = Sub(two, b) y = Pow(c, three)", "expression"),
        (CENTER + "s = Pow(d, two) v = ReduceMean(s, last) e = Add(v, eps) r = Sqrt(e) n = Div(d, r) "
         "g = Mul(n, w) y = Add(g, w)", "layer_norm"),
        (CENTER + "s = Mul(d, d) v = ReduceMean(s, last) e = Add(v, eps) r = Sqrt(e) i = Reciprocal(r) "
         "y = Mul(i, d)", "layer_norm"),
        ("s = Mul(x, x) v = ReduceMean(s, last) e = Add(v, eps) r = Sqrt(e) n = Div(x, r) "
         "y = Mul(w, n)", "rms_norm"),
        ("n = ReduceL2(x, last) c = Max(n, eps) y = Div(x, c)", "l2_normalize"),
        ("y = Mul(x, w)", "scale"),
    ],
)  # fmt: skip
def test_decomposed_function_is_one_layer(tmp_path, body, expected):
    _, types = check_graph(tmp_path, (3, 5, 6), body, False, **SCALARS, last=[-1], eps=1e-3, w=(6,))
    assert types == [expected]


ELEMENTWISE = (
    "Abs Acos Asin Asinh Atan Atanh Ceil Celu Cos Cosh Erf Exp Floor LogSoftmax Neg Reciprocal Round Selu "
    "Shrink Sign Sinh Softmax Softsign Tan ThresholdedRelu<alpha=0.2> LpNormalization"
)


@pytest.mark.parametrize("operator", ELEMENTWISE.split())
def test_unary_operator(tmp_path, operator):
    check_graph(tmp_path, (3, 9), f"t = Tanh(x) y = {operator}(t)")


@pytest.mark.parametrize(
    "reduction", ["Mean", "Max", "Min", "Sum", "Prod", "L1", "L2", "SumSquare", "LogSumExp"]
)
@pytest.mark.parametrize("axes", [[1], [2, 3], [-1]])
def test_reduction(tmp_path, reduction, axes):
    check_graph(tmp_path, IMAGE, f"c = Conv(x, w) y = Reduce{reduction}(c, axes)", w=(3, 4, 1, 1), axes=axes)


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ('y = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(c, v)', {"v": (3, 4, 2, 3)}),
        ('y = Conv<auto_pad="SAME_LOWER">(c, v)', {"v": (3, 4, 2, 2)}),
        ("y = Conv<pads=[0,2,1,0], dilations=[2,1], group=2>(c, v, b)", {"v": (6, 2, 2, 3), "b": (6,)}),
        ("p = Pad(c, pads) y = Conv(p, v)", {"v": (3, 4, 3, 3), "pads": [0, 0, 1, 1, 0, 0, 1, 1]}),
        ("y = ConvTranspose<strides=[2,2], pads=[1,0,0,2], output_padding=[1,0]>(c, v)", {"v": (4, 3, 3, 3)}),
        ('y = ConvTranspose<strides=[2,2], auto_pad="SAME_UPPER">(c, v)', {"v": (4, 3, 3, 3)}),
        ('y = MaxPool<kernel_shape=[2,2], auto_pad="SAME_UPPER">(c)', {}),
        ('y = AveragePool<kernel_shape=[2,2], auto_pad="SAME_LOWER">(c)', {}),
        ("y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[0,0,1,1]>(c)", {}),
        ("y = MaxPool<kernel_shape=[3,2], strides=[2,2], ceil_mode=1>(c)", {}),
        ("y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(c)", {}),
        ('y = Pad<mode="reflect">(c, pads)', {"pads": [0, 0, 2, 1, 0, 0, 1, 3]}),
        ('y = Pad<mode="edge">(c, pads)', {"pads": [0, 0, 2, 1, 0, 0, 1, 3]}),
        ("y = Pad(c, pads, fill)", {"pads": [0, 1, 2, -1, 0, 0, 1, 3], "fill": 2.5}),
        ('y = Resize<mode="nearest">(c, "", s)', {"s": [1.0, 1.0, 1.5, 2.0]}),
        ('y = Resize<mode="cubic">(c, "", s)', {"s": [1.0, 1.0, 2.0, 0.5]}),
        ('y = Resize<mode="linear", coordinate_transformation_mode="asymmetric">(c, "", s)',
         {"s": [1.0, 1.0, 2.0, 2.0]}),
        ("y = DepthToSpace<blocksize=2>(c)", {}),
        ('y = DepthToSpace<blocksize=2, mode="CRD">(c)', {}),
        ("y = Slice(c, a, b, axes, steps)", {"a": [6, 1], "b": [-9, 6], "axes": [2, 3], "steps": [-2, 4]}),
        ("y = Gather<axis=1>(c, order)", {"order": [3, 0, 1, 1, 2]}),
        ("y = Tile(c, counts)", {"counts": [1, 2, 1, 3]}),
        ("a, b = Split<axis=1, num_outputs=2>(c) s = Sigmoid(b) y = Mul(a, s)", {}),
        ("r = Relu(c) y = Concat<axis=2>(c, r)", {}),
        ("m = ReduceMax(c, axes) y = Mul(c, m)", {"axes": [1]}),
        ("y = Add(c, mask)", {"mask": (7, 6)}),
        ("y = PRelu(c, slope)", {"slope": (4, 1, 1)}),
        ("y = InstanceNormalization(c, s, s)", {"s": (4,)}),
        ("y = LayerNormalization<axis=1>(c, s, s)", {"s": (4, 7, 6)}),
        ("y = LRN<size=3, alpha=0.5>(c)", {}),
        ("y = MatMul(v, c)", {"v": (5, 7)}),
        ('y = Einsum<equation="nchw,kcw->nkhw">(c, v)', {"v": (3, 4, 6)}),
        ("f = Flatten(c) y = Gemm<alpha=0.5, beta=2.0>(f, v, b)", {"v": (168, 3), "b": (3,)}),
    ],
)  # fmt: skip
def test_image_operator(tmp_path, body, constants):
    check_graph(tmp_path, IMAGE, f"c = Conv(x, w) {body}", w=(4, 4, 1, 1), **constants)


@pytest.mark.parametrize("seed", range(25))
def test_random_chain_of_views(tmp_path, seed):
    rng = np.random.default_rng(seed)
    shape = [4, 6, 6]
    body = "t0 = Conv(x, w)"
    constants = {"w": (4, 4, 1, 1)}
    for step in range(6):
        source, target, kind = f"t{step}", f"t{step + 1}", rng.integers(4)
        if kind == 0:
            order = rng.permutation(len(shape))
            shape = [shape[axis] for axis in order]
            body += f" {target} = Transpose<perm={[0, *(order + 1).tolist()]}>({source})"
        elif kind == 1:
            size = math.prod(shape)
            first = int(rng.choice([divisor for divisor in range(1, size + 1) if size % divisor == 0]))
            shape = [first, size // first]
            constants[f"s{step}"] = [-1, *shape]
            body += f" {target} = Reshape({source}, s{step})"
        elif kind == 2:
            axis, stride = int(rng.integers(len(shape))), int(rng.integers(1, 3))
            start = int(rng.integers((shape[axis] + 1) // 2))
            shape[axis] = len(range(start, shape[axis], stride))
            constants |= {
                f"a{step}": [start],
                f"b{step}": [999],
                f"c{step}": [axis + 1],
                f"d{step}": [stride],
            }
            body += f" {target} = Slice({source}, a{step}, b{step}, c{step}, d{step})"
        else:
            constants[f"v{step}"] = (shape[-1], shape[-1])
            body += f" {target} = MatMul({source}, v{step})"
    check_graph(tmp_path, (3, 4, 6, 6), body + " y = Flatten(t6)", **constants)


def test_channels_last_graph_has_no_transposes(tmp_path):
    body = "a = Transpose<perm=[0,3,1,2]>(x) b = Conv(a, w) c = Relu(b) y = Transpose<perm=[0,2,3,1]>(c)"
    _, types = check_graph(tmp_path, (2, 8, 8, 3), body, False, w=(5, 3, 3, 3))
    assert types == ["conv+relu"]


def test_shared_weights_stay_tied(tmp_path):
    model, _ = check_graph(tmp_path, (3, 4), "a = MatMul(x, w) b = Tanh(a) y = MatMul(b, w)", w=(4, 4))
    assert len(model.state_dict()) == 1


def test_tensor_with_two_readers_is_not_merged(tmp_path):
    body = "a = MatMul(x, w) b = Add(a, v) c = Relu(a) y = Mul(b, c)"
    _, types = check_graph(tmp_path, (3, 4), body, w=(4, 4), v=(4,))
    assert sorted(types) == ["expression", "fc", "multiply", "relu"]


def test_several_outputs_keep_their_names(tmp_path):
    path = save_graph(tmp_path / "m.onnx", ("N", 4), "hidden = MatMul(x, w) y = Relu(hidden)", w=(4, 3))
    model, _ = import_file(path, output_names=["hidden", "y"])
    x = np.random.default_rng(0).standard_normal((5, 4), np.float32)
    outputs = model.forward(x)
    assert_close(outputs["y"], run_graph(path, x)[0])
    assert outputs["hidden"].min() < 0

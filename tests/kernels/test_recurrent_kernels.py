"""The LSTM and GRU kernels against their formulas in NumPy, at random shapes. Outputs start as NaN."""

import numpy as np
import pytest
from support.operator_reference import compute_relative_error

from minidl import kernels
from minidl.kernels.recurrent import Recurrence, RecurrentParameters, Sequences


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def compute_states(gates, sequence, parameters):
    """Return the hidden states (length + 1, hidden size) of one sample, starting with the zero state."""
    cell = np.zeros(len(parameters.state_weights))
    states = [cell]
    for x in sequence:
        a = np.split(x @ parameters.input_weights + parameters.input_bias, gates)
        b = np.split(states[-1] @ parameters.state_weights + parameters.state_bias, gates)
        if gates == 4:
            cell = sigmoid(a[1] + b[1]) * cell + sigmoid(a[0] + b[0]) * np.tanh(a[2] + b[2])
            states.append(sigmoid(a[3] + b[3]) * np.tanh(cell))
        else:
            update = sigmoid(a[1] + b[1])
            states.append((1 - update) * np.tanh(a[2] + sigmoid(a[0] + b[0]) * b[2]) + update * states[-1])
    return np.array(states)


class RecurrentCase:
    """A random LSTM or GRU, with random inputs, lengths and output gradients."""

    def __init__(self, rng, dtype, batch_size, length, channels, size):
        self.rng, self.dtype = rng, dtype
        self.layer = Recurrence(int(rng.choice([3, 4])), size, bool(rng.integers(2)))
        width, directions = self.layer.gate_count * size, rng.integers(1, 3)
        shapes = (channels, width), (size, width), (width,), (width,)
        self.parameters = [
            RecurrentParameters(*(self.draw_values(*shape) / size**0.5 for shape in shapes))
            for _ in range(directions)
        ]
        self.x = self.draw_values(batch_size, length, channels)
        output_shape = (batch_size,) if self.layer.last_only else (batch_size, length)
        self.dy = self.draw_values(*output_shape, directions * size)
        self.lengths = rng.integers(0, length + 1, batch_size, np.int32) if rng.integers(2) else None
        self.valid_lengths = np.full(batch_size, length) if self.lengths is None else self.lengths
        self.padding = np.arange(length) >= self.valid_lengths[:, None]
        self.x[self.padding] = np.nan

    def draw_values(self, *shape):
        return self.rng.standard_normal(shape).astype(self.dtype)

    def compute_expected(self, x, parameters):
        y = np.zeros((*self.dy.shape[:-1], len(parameters), self.layer.hidden_size), np.result_type(x, float))
        for sample, length in enumerate(self.valid_lengths):
            for direction, direction_parameters in enumerate(parameters):
                order = slice(None, None, -1 if direction else 1)
                states = compute_states(
                    self.layer.gate_count, x[sample, :length][order], direction_parameters
                )
                if self.layer.last_only:
                    y[sample, direction] = states[-1]
                else:
                    y[sample, :length, direction] = states[1:][order]
        return y.reshape(self.dy.shape)

    def run_kernels(self, weight_gradient=True, input_gradient=True):
        y = np.full_like(self.dy, np.nan)
        dx = np.full_like(self.x, np.nan) if input_gradient else None
        grads = [
            RecurrentParameters(*(np.full_like(array, np.nan) for array in direction_parameters))
            for direction_parameters in self.parameters
        ]
        x = Sequences(self.x, self.lengths)
        saved = self.layer.forward(x, self.parameters, y, save_activations=True)
        self.layer.backward(x, self.parameters, saved, self.dy, dx, grads if weight_gradient else None)
        return y, dx, grads

    def assert_matches_reference(self):
        tolerance = 2e-5 if self.dtype == np.float32 else 1e-12
        y, dx, grads = self.run_kernels()
        assert (
            compute_relative_error(y, self.compute_expected(self.x.astype(float), self.parameters))
            <= tolerance
        )
        assert not dx[self.padding].any()
        # Complex-step differentiation gives the directional derivative with no cancellation error.
        inputs = [
            self.x,
            *(array for direction_parameters in self.parameters for array in direction_parameters),
        ]
        actual = [dx, *(array for direction_parameters in grads for array in direction_parameters)]
        perturbations = [self.rng.standard_normal(array.shape) for array in inputs]
        x, *perturbed = (
            array + 1e-30j * perturbation for array, perturbation in zip(inputs, perturbations, strict=True)
        )
        parameters = [RecurrentParameters(*perturbed[i : i + 4]) for i in range(0, len(perturbed), 4)]
        derivative = (self.compute_expected(x.astype(complex), parameters).imag * self.dy).sum() / 1e-30
        size = np.sqrt(sum((array**2).sum() for array in actual))
        assert abs(sum(map(np.vdot, actual, perturbations, strict=True)) - derivative) <= tolerance * size


def test_values_and_gradients_at_random_shapes(variant):
    rng = np.random.default_rng(0)
    for _ in range(30):
        shape = [[1, 2, 7], [1, 2, 5, 9], [1, 3, 16, 35], [1, 2, 5, 16, 17, 40]]
        RecurrentCase(rng, variant, *(int(rng.choice(sizes)) for sizes in shape)).assert_matches_reference()


@pytest.mark.parametrize("shape", [(150, 3, 4, 6), (3, 150, 4, 6), (9, 4, 600, 20), (4, 3, 5, 150)])
def test_several_groups_blocks_and_panels(variant, shape):
    RecurrentCase(np.random.default_rng(shape), variant, *shape).assert_matches_reference()


@pytest.mark.parametrize("threads", [3, 4, 16])
def test_more_threads_than_cores_are_bitwise_reproducible(threads):
    rng = np.random.default_rng(threads)
    with kernels.override_settings(threads=threads):
        for batch_size in 1, 3, 11, 11:
            case = RecurrentCase(rng, np.float32, batch_size, 12, 50, 70)
            case.assert_matches_reference()
            np.testing.assert_equal(case.run_kernels(), case.run_kernels())


def test_each_gradient_is_independent_of_the_other(variant):
    rng = np.random.default_rng(1)
    for _ in range(6):
        case = RecurrentCase(rng, variant, 5, 4, 3, 18)
        _, dx, grads = case.run_kernels()
        np.testing.assert_equal(case.run_kernels(weight_gradient=False)[1], dx)
        np.testing.assert_equal(case.run_kernels(input_gradient=False)[2], grads)


@pytest.mark.parametrize("gates", [3, 4])
def test_decode_state_continues_a_sequence(variant, gates):
    rng = np.random.default_rng(2)
    layer, x = Recurrence(gates, 5, last_only=False), rng.standard_normal((3, 7, 2)).astype(variant)
    shapes = (2, gates * 5), (5, gates * 5), gates * 5, gates * 5
    parameters = [RecurrentParameters(*(rng.standard_normal(shape).astype(variant) for shape in shapes))]
    decode_state = np.zeros((1, 3, 2, 5), variant)
    outputs = []
    for chunk in np.split(x, [1, 5], axis=1):
        outputs.append(np.full((*chunk.shape[:2], 5), np.nan, variant))
        layer.forward(
            Sequences(chunk.copy()),
            parameters,
            outputs[-1],
            save_activations=False,
            decode_state=decode_state,
        )
    expected = [compute_states(gates, sample.astype(float), parameters[0])[1:] for sample in x]
    assert compute_relative_error(np.concatenate(outputs, axis=1), np.array(expected)) < 1e-5


def test_gates_saturate_and_propagate_nan(variant):
    case = RecurrentCase(np.random.default_rng(3), variant, 4, 3, 2, 5)
    case.lengths, case.x = None, case.draw_values(4, 3, 2) * 1e30
    case.x[0, 0, 0] = np.nan
    y, dx, _ = case.run_kernels()
    assert np.isnan(y[0]).any() and np.abs(y[1:]).max() <= 1 and np.isfinite(dx[1:]).all()


def test_tokens_with_a_table_equal_their_embeddings(variant):
    rng = np.random.default_rng(4)
    for batch_size in 1, 2, 5, 9, 70, 70:
        case = RecurrentCase(rng, variant, batch_size, 6, 7, 19)
        table, tokens = case.draw_values(11, 7), rng.integers(0, 11, (batch_size, 6), np.int32)
        case.x = table[tokens]
        tokens[case.padding] = -1
        y, dx, grads = case.run_kernels()
        table_grad = np.zeros(table.shape)
        np.add.at(table_grad, tokens, dx)
        expected = [
            y,
            table_grad,
            *(array.copy() for direction_parameters in grads for array in direction_parameters),
        ]
        actual = [np.full(array.shape, np.nan, variant) for array in expected]
        grads = [RecurrentParameters(*actual[i : i + 4]) for i in range(2, len(actual), 4)]
        x = Sequences(tokens, case.lengths, table)
        saved = case.layer.forward(x, case.parameters, actual[0], save_activations=True)
        case.layer.backward(x, case.parameters, saved, case.dy, actual[1], grads)
        assert max(map(compute_relative_error, actual, expected, strict=True)) < 2e-5


def test_both_passes_partition_the_batch_alike_near_the_threading_threshold():
    rng = np.random.default_rng(5)
    with kernels.override_settings(threads=3):
        for batch_size in range(2, 14):
            RecurrentCase(rng, np.float64, batch_size, 8, 4, 16).assert_matches_reference()

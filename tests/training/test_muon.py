import numpy as np
import pytest

import minidl


@pytest.mark.parametrize(("input_size", "hidden_size"), [(6, 20), (20, 6)])
def test_update_is_the_orthogonalized_gradient(input_size, hidden_size):
    config = {
        "layers": [
            {"type": "data", "size": input_size},
            {"name": "hidden", "type": "fc", "size": hidden_size, "act": "relu"},
            {"name": "output", "type": "fc", "size": 1},
        ],
        "loss": "mse",
        "optimizer": {"type": "muon", "lr": 0.1, "weight_decay": 0},
    }
    model = minidl.build(config)
    rng = np.random.default_rng(0)
    initial_weights = model.state_dict()
    model.train_batch(rng.normal(size=(50, input_size)), rng.normal(size=50))
    updates = {name: initial_weights[name] - array for name, array in model.state_dict().items()}

    gradient = model.graph["hidden"].parameters["weight"].grad
    left, singular_values, right = np.linalg.svd(gradient, full_matrices=False)
    singular_values /= np.linalg.norm(singular_values)
    for _ in range(5):
        singular_values = 3.4445 * singular_values - 4.775 * singular_values**3 + 2.0315 * singular_values**5
    expected = 0.1 * 0.2 * 20**0.5 * (left * singular_values) @ right
    np.testing.assert_allclose(updates["hidden.weight"].T, expected, atol=2e-4)
    np.testing.assert_allclose(abs(updates["output.bias"]), 0.1, rtol=1e-3)  # Adam's first step

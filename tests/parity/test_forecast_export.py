import numpy as np
import onnxruntime
import pandas as pd
import pytest


@pytest.mark.parametrize("horizon", [1, 5])
def test_the_graph_forecasts_as_predict_does(cli, horizon):
    rng = np.random.default_rng(0)
    prices = rng.uniform(1, 2, 60 + horizon).round(2)
    units = 50 + 5 * np.sin(np.arange(len(prices))) - 10 * prices
    units[60:] = np.nan
    pd.DataFrame({"step": range(len(prices)), "units": units, "price": prices}).to_csv(
        "sales.csv", index=False
    )
    cli.init_and_train("sales.csv", "--target", "units", "--horizon", horizon, overrides=["train.epochs=10"])
    cli.run("export", "run", "--out", "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    window = np.full(session.get_inputs()[0].shape[1:], np.nan, np.float32)
    window[-len(prices) :] = np.column_stack([units, prices])
    expected = [float(row["prediction"]) for row in cli.predict("sales.csv")]
    assert session.run(["values"], {"input": window[None]})[0].ravel() == pytest.approx(expected, abs=1e-2)

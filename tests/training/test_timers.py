import time

from support.small_runs import create_small_config

import minidl
from minidl.layers import LAYERS
from minidl.training.benchmark import create_random_batch, time_steps
from minidl.training.timers import summarize_timers


class SlowLayer(minidl.Layer):
    type = "slow"

    def forward(self, x):
        time.sleep(0.002)
        return x

    def backward(self, dy, x):
        time.sleep(0.004)
        return dy


def test_timers_attribute_time_to_the_right_layer_once(monkeypatch):
    monkeypatch.setitem(LAYERS._classes, "slow", SlowLayer)
    config = create_small_config()
    config["layers"].insert(4, {"name": "slow", "type": "slow"})
    model = minidl.build(config)
    durations = time_steps(model, create_random_batch(model, 8), seconds=0)
    rows = {(row["name"], row["phase"]): row for row in summarize_timers(model.get_timers())}
    assert {row["count"] for row in rows.values()} == {len(durations)}
    assert rows["slow", "forward"]["mean"] >= 0.002
    assert rows["slow", "backward"]["mean"] >= 0.004
    assert sum(row["total"] for row in rows.values()) <= sum(durations)


def test_ensemble_members_share_rows():
    model = minidl.build(create_small_config(), overrides=["train.folds=3"])
    durations = time_steps(model, create_random_batch(model, 4), seconds=0)
    rows = summarize_timers(model.get_timers(), model.graph.ensemble)
    assert {row["count"] for row in rows if row["name"] == "scores"} == {3 * len(durations)}

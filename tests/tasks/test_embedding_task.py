import numpy as np
import pytest
from support.small_runs import create_small_config

from minidl.config import dump_yaml
from minidl.tasks import METRICS


def test_neighbor_accuracy_matches_a_direct_search_in_any_batches():
    rng = np.random.default_rng(0)
    labels = np.append(rng.integers(4, size=99), 9)  # the last sample has no possible match
    vectors = rng.standard_normal((100, 3)) + labels[:, None]
    distances = np.linalg.norm(vectors[:, None] - vectors, axis=2) + np.diag(np.full(100, np.inf))
    metric = METRICS.create("neighbor_accuracy")
    totals = metric.add(
        metric.statistics(vectors[30:], labels[30:]), metric.statistics(vectors[:30], labels[:30])
    )
    assert metric.score(totals) == pytest.approx((labels[distances.argmin(1)] == labels)[:-1].mean())


def test_triplet_loss_trains_an_embedding_of_any_size(cli, tmp_path):
    config = create_small_config(loss="triplet")
    config["layers"][-1]["size"] = 6
    (tmp_path / "net.yaml").write_text(dump_yaml(config))
    cli.run("check", "net.yaml")
    cli.run("train", "net.yaml", "--out", "run")
    result = cli.evaluate()
    assert result["neighbor_accuracy"] > 0.7
    assert result["baseline"]["neighbor_accuracy"] == pytest.approx(0.1, abs=0.01)
    np.save("new.npy", np.zeros((2, 8, 8)))
    assert "prediction_5" in cli.predict("new.npy")[0]

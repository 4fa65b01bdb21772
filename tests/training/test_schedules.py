import pytest

from minidl.training.schedules import SCHEDULES


def list_multipliers(section, steps_per_epoch=2, epochs=3):
    schedule = SCHEDULES.create(section)
    return [
        schedule.compute_multiplier(step, steps_per_epoch, steps_per_epoch * epochs)
        for step in range(steps_per_epoch * epochs)
    ]


def test_multipliers_match_known_values():
    assert list_multipliers("constant") == [1] * 6
    assert list_multipliers({"type": "constant", "warmup": 2}) == [0.25, 0.5, 0.75, 1, 1, 1]
    assert list_multipliers({"type": "step", "every": 1, "gamma": 0.5}) == [1, 1, 0.5, 0.5, 0.25, 0.25]
    assert list_multipliers("cosine", 1) == pytest.approx([1, 0.75, 0.25])
    cycle = {"type": "one_cycle", "peak": 0.5, "start": 0.2, "final": 0}
    assert list_multipliers(cycle) == pytest.approx([0.2, 0.6, 1, 0.75, 0.25, 0])


@pytest.mark.parametrize("name", ["cosine", "one_cycle"])
@pytest.mark.parametrize("step_count", range(1, 12))
def test_shortest_runs_have_a_usable_learning_rate(name, step_count):
    multipliers = list_multipliers(name, step_count, 1)
    assert all(0 <= multiplier <= 1 for multiplier in multipliers)
    assert multipliers[0] >= 0.039

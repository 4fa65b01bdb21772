import pytest
import torch

from minidl.training.schedules import SCHEDULES

schedulers = torch.optim.lr_scheduler


@pytest.mark.parametrize(
    ("section", "create_scheduler"),
    [
        ("cosine", lambda optimizer: schedulers.CosineAnnealingLR(optimizer, 70)),
        ("one_cycle", lambda optimizer: schedulers.OneCycleLR(optimizer, 1, 70, cycle_momentum=False)),
        ({"type": "step", "every": 3}, lambda optimizer: schedulers.StepLR(optimizer, 21)),
    ],
)
def test_schedules_match_pytorch(section, create_scheduler):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1)
    scheduler = create_scheduler(optimizer)
    schedule = SCHEDULES.create(section)
    for step in range(70):
        assert schedule.compute_multiplier(step, 7, 70) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()

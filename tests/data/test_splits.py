import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minidl.data.leakage.union_find import UnionFind
from minidl.data.splits import assign_folds, resample_by_weight, split_by_time, split_randomly
from minidl.errors import UserError

FRACTIONS = {"test": 0.2, "val": 0.3}


@given(
    st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12), st.integers(0, 3)), min_size=1, max_size=40)
)
def test_linked_rows_share_a_split_and_each_row_has_one(samples):
    first_keys, second_keys, labels = np.array(samples).T
    union_find = UnionFind(len(samples))
    union_find.merge_equal(first_keys)
    union_find.merge_equal(second_keys)
    groups = union_find.roots
    is_linked = (first_keys[:, None] == first_keys) | (second_keys[:, None] == second_keys)
    assert np.array_equal(groups, np.linalg.matrix_power(is_linked, 64).argmax(1))
    for rows in (
        split_randomly(groups, labels, FRACTIONS, seed=1),
        split_by_time(groups, 1.0 * labels, FRACTIONS),
    ):
        assert sorted(np.concatenate(list(rows.values()))) == list(range(len(samples)))
        assert sum(len(set(groups[split_rows])) for split_rows in rows.values()) == len(set(groups))
        assert len(rows["train"])


def test_a_split_by_time_tests_on_the_latest_rows_and_trains_on_unknown_times():
    times = np.random.default_rng(0).permutation(100).astype(float)
    times[times < 5] = np.nan
    rows = split_by_time(np.arange(100), times, FRACTIONS)
    assert sorted(times[rows["test"]]) == list(range(80, 100))
    assert sorted(times[rows["val"]]) == list(range(50, 80))


def test_folds_are_stratified_and_need_enough_groups():
    labels = np.repeat([0, 1], [40, 10])
    folds = assign_folds(np.arange(50), labels, 5, seed=0)
    assert [np.bincount(labels[folds == fold]).tolist() for fold in range(5)] == [[8, 2]] * 5
    with pytest.raises(UserError, match=r"train\.folds is 5, .* only 2"):
        assign_folds(labels, labels, 5, seed=0)


def test_resampling_follows_the_weights():
    assert resample_by_weight(np.array([1.0, 0.0, 3.0]), 8).tolist() == [0, 0, 2, 2, 2, 2, 2, 2]

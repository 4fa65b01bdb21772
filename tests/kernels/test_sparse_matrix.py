"""The sparse matrix product against SciPy's."""

import numpy as np
import pytest
from scipy import sparse

from minidl.kernels.sparse_matrix import SparseMatrix


@pytest.mark.parametrize(("entry_count", "channels"), [(0, 3), (50, 1), (20_000, 37)])
def test_products_match_scipy(variant, entry_count, channels):
    rng = np.random.default_rng(entry_count)
    rows, columns = (rng.integers(size, size=entry_count, dtype=np.int32) for size in (300, 70))
    values = rng.standard_normal(entry_count).astype(variant)
    matrix = SparseMatrix(rows, columns, values, (300, 70))
    reference = sparse.coo_array((values, (rows, columns)), matrix.shape)
    for actual, expected in ((matrix, reference), (matrix.transpose(), reference.T)):
        dense = rng.standard_normal((actual.shape[1], channels)).astype(variant)
        np.testing.assert_allclose(actual @ dense, expected @ dense, atol=1e-4)
    with pytest.raises(ValueError, match="shapes"):
        matrix @ np.zeros((71, channels), variant)

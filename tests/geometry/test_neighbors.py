import numpy as np
import pytest
from scipy.spatial.distance import cdist

from jaxtl._src.geometry.neighbors import nearest

N = 307
LAYOUTS = {
    "normal": lambda x: x,
    "tight clusters far apart": lambda x: x + 3e3 * (np.arange(N) % 3)[:, None],
    "ties": lambda x: np.sign(x),
    "copies": lambda x: x[np.arange(N) // 25],
    "outlier": lambda x: x * np.where(np.arange(N) == 7, 1e12, 1)[:, None],
    "tiny": lambda x: 1e-30 * x,
    "huge": lambda x: 1e30 * x,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("d", [2, 30])
def test_the_search_is_exact(d, layout):
    for seed in range(3):
        x = LAYOUTS[layout](np.random.default_rng(seed).normal(size=(N, d))).astype(np.float32)
        found = nearest(x, None, k=10)
        distances = cdist(x, x) + np.diag(np.full(N, np.inf))
        expected = np.sort(distances, axis=1)[:, :10]
        np.testing.assert_allclose(np.take_along_axis(distances, found.indices, 1), expected, 1e-4)
        np.testing.assert_allclose(np.sqrt(found.squared) * float(found.unit), expected, 1e-4)
        assert np.diff(np.sort(found.indices), axis=1).all()

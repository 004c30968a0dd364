import jax
import numpy as np
import pytest

from jaxtl._src.solvers.median import middle_values


@pytest.mark.parametrize("weighted", [False, True])
def test_matches_a_sort_whatever_the_ties_and_scales(weighted):
    run = jax.jit(middle_values)
    for seed in range(40):
        rng = np.random.default_rng(seed)
        matrix = rng.lognormal(sigma=seed % 7 + 0.1, size=(9, 9)).round(seed % 4).astype("f4")
        counts = rng.integers(1, 4, 9) if weighted else np.ones(9, int)
        entries = np.sort(matrix.ravel().repeat(np.outer(counts, counts).ravel()))
        entries = entries[entries > 0]
        with jax.numpy_rank_promotion("allow"):
            found = run(matrix, counts.astype("f4") if weighted else None)
        np.testing.assert_array_equal(found, entries[[(len(entries) - 1) // 2, len(entries) // 2]])

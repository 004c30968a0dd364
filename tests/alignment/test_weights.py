"""A weight of 2 is two copies of the row, and a masked row is a deleted one."""

import functools

import jax
import numpy as np
import pytest

import jaxtl
from benchmarks.work import relative_error
from tests.helpers import domains

ALIGNMENTS = {
    "CORAL": jaxtl.fit_coral,
    "transport": jaxtl.fit_transport,
    "linear transport": jaxtl.fit_linear_transport,
    "subspaces": functools.partial(jaxtl.fit_subspace_alignment, num_components=2),
    "TCA": functools.partial(jaxtl.fit_tca, num_components=2),
}
X, Z = (v * [1, 2, 3] for v in domains(30, 24, 3))
COUNTS, OTHERS = np.arange(30) % 4, 1 + np.arange(24) % 3


def outputs(fit):
    return np.vstack([fit.transform_source(X), fit.transform_target(Z)])


@pytest.mark.parametrize("name", ALIGNMENTS)
def test_weights_are_copies_and_a_mask_deletes(name):
    align, mask = ALIGNMENTS[name], np.arange(30) != 5
    spoiled = np.where(mask[:, None], X, np.nan)
    weighted = align(spoiled, Z, mask=mask, source_weights=COUNTS, target_weights=OTHERS)
    copied = align(X.repeat(COUNTS * mask, axis=0), Z.repeat(OTHERS, axis=0))
    assert (
        relative_error(outputs(weighted), outputs(copied))
        < 1e-3
        < relative_error(outputs(align(X, Z)), outputs(copied))
    )


def test_folds_are_a_sweeps_axis():
    folds = jaxtl.kfold_masks(None, 30, num_folds=3)
    found = jaxtl.sweep(lambda *, mask: jaxtl.fit_coral(X, Z, mask=mask), {"mask": folds})().value
    for i, fold in enumerate(np.asarray(folds)):
        member = jax.tree.map(lambda leaf, i=i: leaf[i], found)
        assert relative_error(outputs(member), outputs(jaxtl.fit_coral(X[fold], Z))) < 1e-3

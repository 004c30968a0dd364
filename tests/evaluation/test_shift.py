import jax
import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import jaxtl
from benchmarks.evaluation.accuracy import NULLS, alarms
from tests.helpers import domains


@pytest.mark.study
@pytest.mark.parametrize("null", NULLS)
def test_false_alarms(null):
    table, any_column, _ = alarms(null, "none", range(400), n=60, d=4)
    assert 0.02 <= table <= 0.08 and 0.02 <= any_column <= 0.08  # 5%, within 2.75 standard errors.


def test_it_names_a_change_of_location_and_one_of_spread():
    source, target = domains(250, 250, shift=0)
    target = target * [1, 1.8, 1] - [1, 0, 0]
    test = jaxtl.shift_test(*(pd.DataFrame(x, columns=list("abc")) for x in (source, target)))
    assert test.p_value <= 0.002 and test.columns == ("a", "b", "c")
    assert (test.column_p_values < 0.01).tolist() == [True, True, False]
    gaps = (target.mean(0) - source.mean(0)) / np.sqrt((target.var(0) + source.var(0)) / 2)
    np.testing.assert_allclose(test.column_gaps, gaps, atol=1e-5)


def test_the_auc_is_near_the_best_possible():
    for shift in (0, 0.8):
        found = jaxtl.shift_test(*domains(250, 250, shift=shift)).auc
        assert found == pytest.approx(norm.cdf(shift * 1.5**0.5), abs=0.05)


def test_it_sees_a_change_of_dependence_alone():
    source, target = domains(250, 250, shift=0)
    target[:, 0] = 0.6 * target[:, 1] + 0.8 * target[:, 0]
    test = jaxtl.shift_test(source, target)
    assert test.p_value < 0.01 < test.column_p_values.min()


@pytest.mark.study
@pytest.mark.parametrize("design", ["groups", "weights"])
def test_groups_and_weights_that_explain_the_difference(design):
    ids = np.arange(200) // 5

    @jax.jit
    def p_values(source, target, weights):
        given = (
            {"source_weights": weights}
            if design == "weights"
            else {"groups": ids, "target_groups": ids}
        )
        return [jaxtl.shift_test(source, target, **k).p_value for k in (given, {})]

    found = []
    for seed in range(150):
        source, target = domains(200, 200, d=2, seed=seed, shift=0.4 * (design == "weights"))
        if design == "groups":
            source, target = (x[ids] + x[::-1] / 4 for x in (source, target))
        found.append(p_values(source, target, np.exp(0.4 * source.sum(axis=1))))
    allowed, ignored = np.mean(np.array(found) <= 0.05, axis=0)
    assert allowed <= 0.1 and ignored > 0.6


def test_too_few_rows():
    with pytest.raises(ValueError, match="x_target has 3 rows or groups; pass at least 4"):
        jaxtl.shift_test(*domains(9, 3))

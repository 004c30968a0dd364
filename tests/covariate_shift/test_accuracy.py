"""Target error with default settings, against the same call without adaptation."""

import pytest

from benchmarks import cases
from benchmarks.representations.accuracy import ALIGNMENTS, office_caltech_accuracy
from tests.helpers import needs_data

pytestmark = pytest.mark.study
NUM_ROWS = {cases.airfoil: (None, 188), cases.digits: (800, 800)}


@pytest.mark.parametrize(
    ("draw", "limit"),
    [
        pytest.param(cases.airfoil, 0.90, marks=needs_data),
        pytest.param(cases.abalone, 0.78, marks=needs_data),
        (cases.digits, 0.45),
        (cases.diabetes_unshifted, 1.02),
    ],
)
@pytest.mark.filterwarnings("ignore:x_source has values far")  # One abalone is 1.13 high.
def test_adaptation_helps_under_shift_and_is_harmless_without(draw, limit):
    adapted, plain = cases.adaptation_errors(draw, num_rows=NUM_ROWS.get(draw, (None, None)))
    assert adapted <= limit * plain


@needs_data
def test_subspace_alignment_on_office_caltech():
    assert office_caltech_accuracy(None) == pytest.approx(31.4, abs=0.05)
    assert office_caltech_accuracy(ALIGNMENTS["subspace alignment"]) >= 44.5


def test_sinc_with_the_true_ratio():
    assert cases.sinc_error(num_trials=1500) <= 0.083

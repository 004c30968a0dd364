"""Independent float64 solutions, which the tests use too."""

import warnings


def logistic_regression(x, y, *, ridge, weights=None, fit_intercept=True):
    """The fit from scikit-learn, solved tightly, with the ridge on jaxtl's scale."""
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(
        C=1 / (2 * len(x) * ridge),
        fit_intercept=fit_intercept,
        solver="newton-cholesky",
        tol=1e-13,
        max_iter=1000,
    )
    with warnings.catch_warnings(action="ignore"):  # Its line search ends at rounding error.
        return model.fit(x, y, weights)

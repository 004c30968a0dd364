"""A cell in which a fit or a run of ``train`` failed is flagged, however deep that lies."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtl

X, Y = np.array([0.0, 1.0, 4.0, 5.0]), np.array([0, 0, 1, 1])


def slope(ridge, scale=1.0):
    """With no ridge there is no minimum."""
    return -scale * jaxtl.fit_logistic(X, Y, num_classes=2, ridge=ridge, max_steps=12).coef[0, 1]


def trained(ridge):
    settings = {"optimizer": optax.sgd(0.1), "num_steps": 2}
    return jaxtl.train(lambda w, _: (w - slope(ridge)) ** 2, 0.0, **settings).params


def diverged(ridge):
    sgd = optax.sgd(jnp.where(ridge > 0, 0.1, 1e30))
    return -abs(jaxtl.train(lambda w, _: w**2, 1.0, optimizer=sgd, num_steps=9).params)


@pytest.mark.parametrize(
    "loss",
    [
        jax.checkpoint(slope),
        lambda ridge: jax.grad(jax.jit(slope), 1)(ridge, 1.0),
        lambda ridge: jax.grad(jax.checkpoint(slope), 1)(ridge, 1.0),
        trained,
        diverged,
    ],
)
def test_such_a_cell_is_never_the_best(loss):
    with pytest.warns(jaxtl.ConvergenceWarning, match="1 of the sweep's 2 cells"):
        result = jaxtl.sweep(lambda *, ridge: loss(ridge), {"ridge": [0.0, 0.5]})()
    assert result.value[0] < result.value[1] and result.best()[0]["ridge"] == 0.5


def test_train_warns_of_a_fit_inside_its_objective():
    with pytest.warns(jaxtl.ConvergenceWarning, match="a fit in objective that did not converge"):
        trained(0.0)

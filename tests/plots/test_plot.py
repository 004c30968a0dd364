import sys

import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import optax
import pandas as pd
import pytest

import jaxtl
from jaxtl import plot
from tests.helpers import domains

A, B = np.linspace(0, 1, 11), np.logspace(-3, 3, 7)


@pytest.fixture
def ax():
    axes = matplotlib.figure.Figure().subplots()
    yield axes
    axes.figure.draw_without_rendering()


def bowl(**grid):
    def loss(*, a, b=1.0):
        return jnp.where(a == 0, jnp.nan, (a - 0.3) ** 2 + jnp.log10(b / 10) ** 2)

    return jaxtl.sweep(loss, grid)()


def texts(items):
    return [item.get_text() for item in items]


def test_a_heat_map_stars_the_best_cell(ax):
    result = bowl(a=A, b=B)
    assert plot.sweep(result, ax) is ax
    np.testing.assert_array_equal(ax.images[0].get_array().filled(np.nan), result.value)
    assert ax.collections[0].get_offsets().tolist() == [[4, 3]]
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("b", "a")
    assert "a = 0.3, b = 10" in ax.get_title()


def test_curves_run_along_the_longer_axis(ax):
    result = bowl(a=A[1:4], b=B[::-1])
    plot.sweep(result, ax, maximize=True, label="gain")
    np.testing.assert_array_equal(ax.lines[2].get_ydata(), result.value[2, ::-1])
    assert texts(ax.get_legend().get_texts()) == ["0.1", "0.2", "0.3"]
    assert (ax.get_xlabel(), ax.get_ylabel(), ax.get_xscale()) == ("b", "gain", "log")
    assert "a = 0.1, b = 0.001" in ax.get_title()


def test_weights_show_their_effective_sample_size(ax):
    plot.weights([3.0, 3.0, 0.0, 0.0, 0.0], ax)
    assert ax.get_title() == "effective sample size 2 of 5 rows"
    assert [ax.patches[i].get_height() for i in (0, -1)] == [3, 2]


def test_balance_names_the_columns(ax):
    source, target = (pd.DataFrame(x, columns=["age", "size", "cost"]) for x in domains(shift=0))
    target += [1, 3, 0]
    found = jaxtl.shift_diagnostics(source, target, np.exp(source["age"]))
    plot.balance(found, ax)
    assert texts(ax.get_yticklabels()) == ["cost", "age", "size"]
    for dots, gaps in zip(ax.collections[1:], ("before", "after"), strict=True):
        expected = np.asarray(getattr(found, f"imbalance_{gaps}"))[[2, 0, 1]]
        np.testing.assert_allclose(dots.get_offsets()[:, 0], expected)


def test_a_graph_shows_each_class_and_the_unreached(ax):
    x = pd.DataFrame({"east": np.arange(5.0), "north": np.arange(5.0) ** 2})
    graph, labeled = (
        jaxtl.Graph.from_edges([0, 2], [1, 3], [1, 2], num_nodes=5),
        x.east.isin([0, 3]),
    )
    with pytest.warns(jaxtl.UnreachedWarning):
        fit = jaxtl.fit_label_propagation(graph, [0, 0, 0, 1, 0], labeled, lam=0, num_classes=2)
    edges, *groups = plot.graph(fit, graph, x, ax, labeled=labeled).collections
    assert [segment[:, 0].tolist() for segment in edges.get_segments()] == [[0, 1], [2, 3]]
    drawn = {group.get_label(): group.get_offsets()[:, 0].tolist() for group in groups}
    assert drawn == {"class 0": [0, 1], "class 1": [2, 3], "unreached": [4], "labelled": [0, 3]}
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("east", "north")
    with pytest.raises(ValueError, match="two coordinates"):
        plot.graph(fit, graph, x.east, ax)


def test_similarity_of_a_matrix_and_of_a_model(ax):
    plot.similarity(pd.DataFrame([[0, 4], [2, 0]], columns=["red", "white"]), ax)
    assert ax.images[0].get_array().tolist() == [[0, 3], [3, 0]]
    assert texts(ax.get_xticklabels()) == ["red", "white"]
    x, task = np.arange(30.0), np.arange(30) % 3
    model = jaxtl.fit_multitask_shared(x, np.where(task, x, -x), task, num_tasks=3, lam=0.01)
    cosines = plot.similarity(model, ax).images[1].get_array()
    np.testing.assert_allclose(cosines[1], [-1, 1, 1])


def test_training_curves_of_a_sweep(ax):
    def run(*, rate):
        return jaxtl.train(lambda p, key: p**2, 1.0, optimizer=optax.sgd(rate), num_steps=4)

    plot.training(jaxtl.sweep(run, {"rate": [0.1, 0.25]})(), ax)
    np.testing.assert_allclose(ax.lines[1].get_ydata(), 0.25 ** np.arange(4))
    assert texts(ax.get_legend().get_texts()) == ["rate = 0.1", "rate = 0.25"]


def test_the_wrong_result_is_named():
    for draw in (plot.sweep, plot.balance, plot.training):
        with pytest.raises(TypeError, match="result is a list; pass what"):
            draw([1.0])
    with pytest.raises(ValueError, match="reduce it to one or two"):
        plot.sweep(jaxtl.sweep(lambda *, a, b, c: a, {"a": A, "b": A, "c": A})())
    with pytest.raises(ValueError, match="result is batched"):
        plot.sweep(jax.vmap(lambda a: bowl(a=a))(jnp.ones((2, 3))))


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"jaxtl\[plot\]"):
        plot.weights([1.0])


def test_names_are_shown_as_typed():
    names = ["cost_$_per_$", "<b>"]  # Drawing the first as TeX would raise.
    source, target = (pd.DataFrame(x, columns=names) for x in domains(d=2))
    graph = jaxtl.knn_graph(source)
    scores = jaxtl.fit_label_propagation(graph, np.ones(120), np.arange(120) < 60, lam=0)
    grid = jaxtl.sweep(lambda **k: sum(k.values()), dict.fromkeys(names, (1.0, 2.0)))()
    for draw in (
        lambda ax: plot.balance(jaxtl.shift_diagnostics(source, target, np.ones(120)), ax),
        lambda ax: plot.similarity(1 - np.eye(2), ax, names=names),
        lambda ax: plot.graph(scores, graph, source, ax),
        lambda ax: plot.sweep(grid, ax, label=names[0]),
        lambda ax: plot.sweep(grid, ax, label=names[0], kind="heatmap"),
    ):
        figure = draw(matplotlib.figure.Figure().subplots()).figure
        figure.draw_without_rendering()
        assert names[0] in [text.get_text() for text in figure.findobj(matplotlib.text.Text)]


def test_shift_and_risk(ax):
    source, target = (
        pd.DataFrame(x, columns=["$a_", "b$_$", "c"]) for x in domains(250, 250, shift=0)
    )
    target["c"] += 0.7
    test = jaxtl.shift_test(source, target)
    plot.shift(test, ax)
    np.testing.assert_allclose(ax.collections[1].get_offsets(), [[test.column_gaps[2], 2]])
    assert ax.get_yticklabels()[-1].get_text() == "c" and "y given x" in ax.texts[0].get_text()
    risk = jaxtl.estimate_risk(source, source.c**2, target)
    other = plot.risk(risk, ax.figure.add_subplot())
    assert [bar.get_width() for bar in other.patches] == [risk.source_value, risk.value]
    assert list(other.lines[0].get_xdata()) == [risk.low, risk.high]


def test_class_shares(ax):
    y, scores = np.arange(400) % 2, np.log([[0.9, 0.1], [0.2, 0.8]])
    fit = jaxtl.fit_label_shift(scores[y], y, scores[y * (np.arange(400) < 200)])
    plot.class_shares(fit, ax, names=["well", "ill"])
    np.testing.assert_allclose(
        [bar.get_height() for bar in ax.patches], [0.5, 0.5, 0.75, 0.25], atol=0.01
    )

"""The shared checks, through the public functions."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import jaxtl
from jaxtl import Graph, fit_covariate_shift, fit_iwls, fit_kmm, fit_logistic, weighted_nll
from tests.helpers import regression

X, Y, W = regression(n=20, d=3)
IDS = np.arange(20) % 2
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
SOME = np.arange(20) < 6
A = np.ones((20, 20))


def spread(y=Y, labeled=SOME, lam=0, **settings):
    return jaxtl.fit_label_propagation(Graph.from_adjacency(A), y, labeled, lam=lam, **settings)


def shared(task=IDS, lam=1, **settings):
    return jaxtl.fit_multitask_shared(X, Y, task, num_tasks=2, lam=lam, **settings)


def easy(x=X, y=Y, **settings):
    return jaxtl.fit_easy_adapt(FRAME, Y, x, y, lam=1, **settings)


def posterior(log_probs=-A[:, :2], **settings):
    return jaxtl.fit_posterior_ratio(X, IDS, log_probs, **settings)


def spoiled(array, value):
    array = array.astype(float)
    array[(4, 1)[: array.ndim]] = value
    return array


# fmt: off
BAD = [
    (lambda: jaxtl.fit_subspace_alignment(X, X, num_components=4), "is 4 but .* only 3 features"),
    (lambda: jaxtl.fit_subspace_alignment(X, X[:2], num_components=3), "only 2 rows in x_target"),
    (lambda: jaxtl.fit_tca(X, X, num_components=5, kernel_features=4), "only 4 kernel_features"),
    (lambda: jaxtl.fit_tca(X, X, num_components=0), "num_components is 0"),
    (lambda: jaxtl.fit_tca(X, X, num_components=1, bandwidth=1), "bandwidth needs kernel_features"),
    (lambda: jaxtl.fit_coral(X, X[:, :1]), "x_target has 1 features but x_source has 3"),
    (lambda: jaxtl.fit_coral(X, X, ridge=-2), "ridge is -2"),
    (lambda: shared(IDS + 1), "task has 2 at row 1; task ids .* 0 to 1"),
    (lambda: shared(IDS / 2), "task has 0.5 at row 1"),
    (lambda: shared(IDS[1:]), r"task has shape \(19,\)"),
    (lambda: shared(["a"] * 20), "task has dtype .*encode_labels"),
    (lambda: shared(lam=-1), "lam is -1"),
    (lambda: shared(shared_lam=np.nan), "shared_lam is nan"),
    (lambda: shared().predict(X, 2), "task is 2; task ids"),
    (lambda: shared().predict(X, -IDS), "task has -1 at row 1"),
    (lambda: shared().predict(X[:, :2], 0), "x has 2 features but the training data has 3"),
    (lambda: jaxtl.fit_multitask_graph(X, Y, IDS, -A, lam=1), "similarity has -1 .*non-negative"),
    (lambda: jaxtl.fit_multitask_graph(X, Y, IDS, X, lam=1), "similarity has shape .*square"),
    (lambda: jaxtl.fit_multitask_graph(X, Y, IDS, [[0]], lam=1), "task has 1 at row 1"),
    (lambda: jaxtl.task_graph_penalty({"w": X[:3]}, A), r"leaf of shape \(3, 3\) .* 20 tasks"),
    (lambda: jaxtl.agreement_penalty(X, Y), "target_outputs has 1 features"),
    (lambda: jaxtl.agreement_penalty(Y, Y[:1]), "target_outputs has shape .* 20 rows"),
    (lambda: jaxtl.multitask_risk(Y, IDS, num_tasks=1), "task has 1 at row 1"),
    (lambda: jaxtl.pooling_weights(3, 2, source_share=1.5), "source_share is 1.5"),
    (lambda: jaxtl.pooling_weights(3, 0, source_share=0.5), "num_target is 0"),
    (lambda: jaxtl.easy_adapt_features(X, IDS, shared=X[1:]), "shared has shape"),
    (lambda: jaxtl.stack_tasks([]), r"one \(x, y\) pair"),
    (lambda: jaxtl.stack_tasks([(X, Y), (X[:, :2], Y)]), "x of task 1 has 2 features but .* 3"),
    (lambda: jaxtl.stack_tasks([(X, Y[1:]), (X[1:], Y)]), "y of task 0 has 19 rows"),
    (lambda: easy(X[:, :2]), "x_target has 2 features but x_source has 3"),
    (lambda: easy(FRAME[["b", "a", "c"]]), "x_target has columns"),
    (lambda: easy(X[:0], Y[:0]), "x_target is empty"),
    (lambda: easy(spoiled(X, np.nan)), "followed by x_target, has nan at row 24"),
    (lambda: easy(agreement=1), "agreement needs x_unlabeled"),
    (lambda: easy(x_unlabeled=Y), "x_unlabeled has 1 features"),
    (lambda: posterior(A[:, :2] / 2), "holds probabilities; pass their logarithms"),
    (lambda: posterior(Y), "source_log_probs has shape .*two or more classes"),
    (lambda: posterior(spoiled(X, np.nan)), "source_log_probs has nan at row 4"),
    (lambda: posterior(X - np.inf), "source_log_probs has -inf at row 0"),
    (lambda: posterior(source_coef=X[:3]), r"source_coef has shape \(3, 3\).*\(3, 2\)"),
    (lambda: posterior().predict(X, X), "source_log_probs has shape .*the 2 classes"),
    (lambda: fit_iwls(spoiled(X, np.nan), Y), "x has nan at row 4, column 1; .*finite"),
    (lambda: fit_iwls(jnp.asarray(spoiled(X, np.inf)), Y), "x has inf at row 4"),
    (lambda: fit_iwls(spoiled(X, np.nan), Y, mask=IDS == 0), "x has nan at row 4"),
    (lambda: fit_iwls(X * np.nan, Y), "x has nan at row 0"),
    (lambda: fit_iwls(X, spoiled(Y, -np.inf)), "y has -inf at row 4"),
    (lambda: fit_iwls(X, Y[1:]), r"y has shape \(19,\) but .* 20 rows"),
    (lambda: fit_iwls(X, None), "y is None"),
    (lambda: fit_iwls(X[None], Y), "x has shape .*vmap"),
    (lambda: fit_iwls(X + 1j, Y), "x has dtype complex"),
    (lambda: fit_iwls([[1, 2], [3]], [1, 2]), "x is not numeric"),
    (lambda: fit_iwls(FRAME.assign(town="Ely"), Y), r"x is not numeric in columns \['town'\]"),
    (lambda: jaxtl.knn_graph(scipy.sparse.csr_array((10**5, 10**5))), "x is sparse"),
    (lambda: fit_iwls(X, Y, weights=spoiled(W, -1)), "weights has -1 at row 4; .*non-negative"),
    (lambda: fit_iwls(X, Y, weights=W[1:]), "weights has shape"),
    (lambda: fit_iwls(X, Y, weights=0 * W), "weights is zero for every row"),
    (lambda: fit_iwls(X, Y, mask=IDS), "mask has dtype int64; pass booleans"),
    (lambda: fit_iwls(X, Y, mask=IDS > 5), "mask is False for every row"),
    (lambda: fit_iwls(X, Y, ridge=-1), "ridge is -1; .*0 or more"),
    (lambda: fit_iwls(X, Y, ridge=[1, 2]), "ridge has shape .*sweep"),
    (lambda: fit_iwls(X, Y, fit_intercept="no"), "fit_intercept is 'no'"),
    (lambda: fit_iwls(X, Y).predict(X[:, :2]), "x has 2 features but the training data has 3"),
    (lambda: fit_iwls(X, Y).predict(X[0]), "one row has shape"),
    (lambda: fit_iwls(X, Y).predict(spoiled(X, np.nan)), "x has nan at row 4"),
    (lambda: fit_iwls(FRAME, Y).predict(FRAME[["b", "a", "c"]]), r"x has columns \['b', 'a'"),
    (lambda: fit_logistic(X, 2 * IDS - 1, num_classes=2), "y has -1 at row 0; .*encode_labels"),
    (lambda: fit_logistic(X, 2 * IDS, num_classes=2), "y has 2 at row 1; .*encode_labels"),
    (lambda: fit_logistic(X, IDS / 2, num_classes=2), "y has 0.5 .*encode_labels"),
    (lambda: fit_logistic(X, IDS.astype(str), num_classes=2), "y has dtype .*encode_labels"),
    (lambda: fit_logistic(X, np.eye(2)[IDS], num_classes=2), "y has shape"),
    (lambda: fit_logistic(X, IDS, num_classes=1), "num_classes is 1; pass at least 2"),
    (lambda: fit_logistic(X, IDS, num_classes=2.0), "num_classes is 2.0; pass an integer"),
    (lambda: jax.jit(fit_logistic)(X, IDS, num_classes=2), "num_classes is static"),
    (lambda: jaxtl.fit_ratio(X, X[:, :2]), "x_target has 2 features but x_source has 3"),
    (lambda: jaxtl.fit_ratio(X, X[:0]), "x_target is empty"),
    (lambda: jaxtl.fit_ratio([], X), "x_source is empty"),
    (lambda: jaxtl.fit_ratio(X, X, key=0), "key is 0; .*jax.random.key"),
    (lambda: jaxtl.fit_logistic_ratio(X, spoiled(X, np.nan)), "x_target has nan"),
    (lambda: jaxtl.fit_logistic_ratio(FRAME, FRAME[["c", "b", "a"]]), "x_target has columns"),
    (lambda: fit_kmm(X, X, bandwidth=0), "bandwidth is 0; .*above 0"),
    (lambda: fit_kmm(X, X, bandwidth=[1, 2]), "bandwidth has shape .* 3 features"),
    (lambda: fit_kmm(X, X, max_weight=0.5), "max_weight .* is 0.5; .*at least 1"),
    (lambda: jax.jit(lambda x: fit_kmm(x, x, max_weight=0.5))(X), "max_weight"),
    (lambda: fit_kmm(X, X, kernel="linear"), "kernel is 'linear'"),
    (lambda: fit_kmm(X, X, kernel=jnp.inner, bandwidth=1), "bandwidth .* kernel"),
    (lambda: fit_kmm(X, X, kernel=jnp.vdot), r"kernel returned shape \(\)"),
    (lambda: fit_kmm(X, X, kernel=lambda a, b: jnp.log(a @ b.T)), "kernel has nan"),
    (lambda: fit_kmm(X, X, rank=0), "rank is 0; pass at least 1"),
    (lambda: jaxtl.fit_rulsif(X, X, alpha=1.5), r"alpha is 1.5; .*\[0, 1\]"),
    (lambda: jaxtl.fit_rulsif(X, X, ridge=-3), "ridge is -3"),
    (lambda: jaxtl.fit_rulsif(X, X, centers=0), "centers is 0"),
    (lambda: jaxtl.fit_rulsif(X, X, centers=2.5), "centers is 2.5; pass an integer"),
    (lambda: jaxtl.fit_kliep(X, X, centers=X[:, :2]), "centers has 2 features"),
    (lambda: jaxtl.fit_kliep(X, X, bandwidth=-1), "bandwidth is -1"),
    (lambda: jaxtl.flattened_weights(W, tau=2), r"tau is 2; .*\[0, 1\]"),
    (lambda: jaxtl.flattened_weights(W, tau=np.nan), "tau is nan"),
    (lambda: jaxtl.relative_weights(W, alpha=-0.1), "alpha is -0.1"),
    (lambda: jaxtl.relative_weights(-W, alpha=0.5), "ratio has -"),
    (lambda: jaxtl.ratio_from_logits(Y, num_source=0, num_target=1), "num_source is 0"),
    (lambda: jaxtl.effective_sample_size([]), "weights is empty"),
    (lambda: jaxtl.weighted_risk(Y - Y[:, None]), r"losses has shape \(20, 20\)"),
    (lambda: weighted_nll(X, Y, likelihood="gaussian"), "y has shape .* outputs"),
    (lambda: weighted_nll(Y, 2 * IDS - 1, likelihood="bernoulli"), "y has -1 .*encode_labels"),
    (lambda: weighted_nll(X, 3 * IDS, likelihood="categorical"), "y has 3 .*from 0 to 2"),
    (lambda: weighted_nll(Y, IDS, likelihood="categorical"), "outputs has one column"),
    (lambda: weighted_nll(Y, Y, likelihood="poisson"), "likelihood is 'poisson'"),
    (lambda: jaxtl.l2_penalty({"w": Y}, anchor={"w": Y[:, None]}), "anchor .* same structure"),
    (lambda: jaxtl.l2_penalty({"w": spoiled(Y, np.nan)}), r"params\['w'\] has nan"),
    (lambda: jaxtl.encode_labels(["a", np.nan]), "y has nan at row 1"),
    (lambda: jaxtl.encode_labels(pd.array([1, None])), "y has .* at row 1"),
    (lambda: jaxtl.kfold_masks(None, 3, num_folds=4), "num_folds is 4 but there are 3 rows"),
    (lambda: fit_covariate_shift(X, spoiled(Y, np.nan), X), "y_source has nan"),
    (lambda: fit_covariate_shift(X, IDS + 1, X, num_classes=2), "y_source has 2"),
    (lambda: fit_covariate_shift(X, Y, X, ratio=-W), "ratio has -"),
    (lambda: fit_covariate_shift(X, Y, X, taus=[0, 2]), "taus has 2"),
    (lambda: fit_covariate_shift(X, Y, X, ridges=[]), "ridges is empty"),
    (lambda: fit_covariate_shift(X, Y, X, taus=[0], alphas=[0]), "taus and alphas"),
    (lambda: fit_covariate_shift(X, Y, X, mask=np.arange(20) < 3), "num_folds is 5 but .* 3 rows"),
    (lambda: Graph.from_adjacency(X), r"a has shape \(20, 3\); .*square"),
    (lambda: Graph.from_adjacency(spoiled(A, -1)), "a has -1 at row 4, column 1; .*non-negative"),
    (lambda: Graph.from_adjacency(scipy.sparse.coo_array(spoiled(A, -1))), r"a\[4, 1\] is -1"),
    (lambda: Graph.from_edges([0], [1], [-1], num_nodes=2), "weights has -1 .*non-negative"),
    (lambda: Graph.from_edges([0], [2], [1], num_nodes=2), "receivers has 2 .*from 0 to 1"),
    (lambda: Graph.from_edges([0, 1], [1], [1], num_nodes=2), "lengths differ"),
    (lambda: jaxtl.knn_graph(X, k=20), "k is 20 but x has 20 rows"),
    (lambda: jaxtl.knn_graph(X, bandwidth=0), "bandwidth is 0"),
    (lambda: jaxtl.laplacian_penalty(Y, A), "graph is a ndarray; .*from_adjacency"),
    (lambda: jaxtl.laplacian_penalty(Y[1:], Graph.from_adjacency(A)), "19 rows but graph has 20"),
    (lambda: jaxtl.predict_from_neighbors(X, Y, X[:, :2]), "x_new has 2 features"),
    (lambda: jaxtl.predict_from_neighbors(X, Y[1:], X), "scores has shape"),
    (lambda: jaxtl.density_weights(X, X[:, :2]), "x_unlabeled has 2 features"),
    (lambda: spread(labeled=SOME & False), "labeled is False for every row"),
    (lambda: spread(labeled=IDS), "labeled has dtype int64; pass booleans"),
    (lambda: spread(spoiled(Y, np.nan)), "y has nan at row 4"),
    (lambda: spread(IDS - 1, num_classes=2), "y has -1 at row 0"),
    (lambda: spread(lam=-1), "lam is -1"),
    (lambda: jaxtl.fit_self_training(X, IDS, SOME[1:], num_classes=2), "labeled has shape"),
    (lambda: jaxtl.fit_cluster_labels(X, IDS, SOME, num_classes=2, num_clusters=21), "is 21 but"),
    (lambda: jaxtl.fit_gaussian_mixture(X, IDS, SOME, num_classes=2, shrinkage=0), "shrinkage is"),
]
# fmt: on


@pytest.mark.parametrize(("call", "message"), BAD, ids=[message for _, message in BAD])
def test_bad_input_names_the_argument(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_booleans_one_feature_and_column_vectors():
    x = X[:, 0] > 0
    expected = np.where(x, np.average(Y[x], weights=W[x]), np.average(Y[~x], weights=W[~x]))
    for fit in (fit_iwls, jax.jit(fit_iwls)):
        model = fit(x, Y[:, None], weights=W[:, None])
        np.testing.assert_allclose(model.predict(x), expected[:, None], rtol=1e-5)


def test_an_offset_that_cannot_be_subtracted_warns():
    with pytest.warns(UserWarning, match="Column 1 of x has an offset"):
        fit_iwls(np.add(X, [0, 1e6, 0]), Y, fit_intercept=False)


def test_inputs_are_never_modified():
    arrays = spoiled(X, np.nan), Y.copy(), X.astype(np.float32), W.astype(np.float32)
    before = copy.deepcopy(arrays)
    x, y, x_target, ratio = arrays
    fit_covariate_shift(x, y, x_target, ratio=ratio, mask=np.arange(20) != 4).predict(x_target)
    np.testing.assert_equal(arrays, before)


def test_results_do_not_alias_their_inputs():
    grid = np.ones(3, np.float32)
    result = jaxtl.sweep(lambda *, a: a, {"a": grid})()
    grid[:] = 0
    assert result.grid["a"].tolist() == [1, 1, 1]


def test_results_are_frozen():
    with pytest.raises(AttributeError):
        fit_iwls(X, Y).coef = 0

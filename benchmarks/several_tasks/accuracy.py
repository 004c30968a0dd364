"""Multi-task learning and supervised transfer: accuracy on the tables in ``JAXTL_DATA``."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import normalize, scale

import jaxtl
from benchmarks import cases
from benchmarks.timing import describe_machine

SCHOOLS = 139


def school(split):
    """Rows, scores, schools and the training mask."""
    data = cases.load("school")
    return data["x"], data["y"], data["task"].astype(int), data["train_mask"][split] > 0


def school_variance(seed=0):
    """Percent of the test variance explained in each split, with lam chosen on training rows."""

    def trial(x, y, task, train, *, lam, fold):
        model = jaxtl.fit_multitask_shared(
            x, y, task, num_tasks=SCHOOLS, lam=lam, mask=train & fold
        )
        return jaxtl.weighted_risk(
            (model.predict(x, task) - y) ** 2, mask=train & ~fold
        ), model.info

    folds = jaxtl.kfold_masks(jax.random.key(seed), len(school(0)[0]), num_folds=3)
    search = jaxtl.sweep(trial, {"lam": np.logspace(-2, 1, 7), "fold": folds})
    scores = []
    for split in range(10):
        x, y, task, train = school(split)
        lam = search(x, y, task, train).mean("fold").best()[0]["lam"]
        model = jaxtl.fit_multitask_shared(x, y, task, num_tasks=SCHOOLS, lam=lam, mask=train)
        pooled = jaxtl.fit_iwls(x, y, ridge=1 / train.sum(), mask=train)
        errors = [
            np.mean((f - y)[~train] ** 2) for f in (model.predict(x, task), pooled.predict(x))
        ]
        scores.append(100 * (1 - np.array(errors) / y[~train].var()))
    return np.mean(scores, axis=0)


def landmine():
    """Mean test AUC over the fields. Every second row of each field and class is for training."""
    data = cases.load("landmine")
    x, y, task = scale(data["x"]), data["y"].astype(int), data["task"].astype(int)
    train = np.zeros(len(y), bool)
    for group in np.unique(2 * task + y):
        train[np.flatnonzero(2 * task + y == group)[::2]] = True
    rows = x[train], y[train], task[train]
    folds = jaxtl.kfold_masks(jax.random.key(0), train.sum(), num_folds=5)

    def report(name, logits):
        scores = np.asarray(logits[:, 1])
        tests = (~train & (task == m) for m in range(29))
        print(f"landmine, {name}: {np.mean([roc_auc_score(y[t], scores[t]) for t in tests]):.3f}")

    def tuned(name, fit, grid):
        def trial(x, y, task, *, fold, **settings):
            model = fit(x, y, task, num_classes=2, mask=fold, **settings)
            logits = model.logits(x, task)
            return jaxtl.weighted_nll(logits, y, likelihood="categorical", mask=~fold), model.info

        settings, _ = jaxtl.sweep(trial, grid | {"fold": folds})(*rows).mean("fold").best()
        chosen = ", ".join(f"{key} {value:.1g}" for key, value in settings.items())
        report(f"{name} at {chosen}", fit(*rows, num_classes=2, **settings).logits(x, task))

    report("pooled", jaxtl.fit_logistic(x, y, num_classes=2, mask=train).logits(x))
    separate = (
        jaxtl.fit_logistic(x, y, num_classes=2, mask=train & (task == m)) for m in range(29)
    )
    report("separate", np.stack([model.logits(x) for model in separate])[task, np.arange(len(x))])
    lams = np.logspace(-4, -1, 7)
    tuned("shared", functools.partial(jaxtl.fit_multitask_shared, num_tasks=29), {"lam": lams})
    means = scale([rows[0][rows[2] == m].mean(axis=0) for m in range(29)])
    graph = functools.partial(jaxtl.fit_multitask_graph, similarity=jaxtl.knn_graph(means, k=5))
    tuned("graph", graph, {"lam": 10 * lams, "ridge": [1e-5, 1e-4, 1e-3]})


def tuned_easy_adapt(lams, num_classes, equal_rows):
    """A function that fits one-hot labels, at the best lam for held-out target rows."""

    def easy_adapt(x_source, y_source, x_target, y_target, **settings):
        sizes = len(x_source), len(x_target)
        weights = np.repeat([sizes[0] / sizes[1], 1], sizes) if equal_rows else None
        return jaxtl.fit_easy_adapt(
            x_source, y_source, x_target, y_target, weights=weights, **settings
        )

    def trial(x_source, y_source, x_target, y_target, *, lam, fold):
        held_out = jnp.arange(len(x_target)) % 3 == fold
        mask = jnp.concatenate([jnp.ones(len(x_source), bool), ~held_out])
        model = easy_adapt(x_source, y_source, x_target, y_target, lam=lam, mask=mask)
        # Correlation, like the argmax, ignores scale. Squared error would count shrinkage as harm.
        scores = model.predict(x_target, 1) - 1 / num_classes
        match, size = (
            jaxtl.weighted_risk((scores * v).sum(axis=1), mask=held_out) for v in (y_target, scores)
        )
        return -match / jnp.sqrt(size), model.info

    search = jaxtl.sweep(trial, {"lam": lams, "fold": np.arange(3, dtype=np.int32)})

    def fit(x_source, y_source, x_target, y_target):
        order = np.argsort(y_target, kind="stable")  # So that every fold has every class.
        one_hot = np.eye(num_classes)
        data = x_source, one_hot[y_source], x_target[order], one_hot[y_target[order]]
        return easy_adapt(*data, lam=search(*data).mean("fold").best()[0]["lam"])

    return fit


def transfer_accuracies(fit, x, y, source, target, test, penalty):
    """Percent accuracy of EasyAdapt, and of ridge on the source, the target and both."""
    predictions = [
        fit(x[source], y[source], x[target], y[target]).predict(x[test], 1).argmax(axis=1)
    ]
    for rows in (source, target, source | target):
        known, new = (np.pad(x[part], ((0, 0), (0, 1)), constant_values=1) for part in (rows, test))
        ridge = Ridge(penalty, fit_intercept=False).fit(known, np.eye(y.max() + 1)[y[rows]])
        predictions.append(ridge.predict(new).argmax(axis=1))
    return [100 * np.mean(np.asarray(p) == y[test]) for p in predictions]


def office(num_trials=20, equal_rows=False):
    data = cases.load("office_caltech_surf")
    x, y = normalize(data["x"]), data["y"].astype(int)
    for domain in range(4):
        x[data["domain"] == domain] = scale(x[data["domain"] == domain])
    fit = tuned_easy_adapt(np.logspace(-1, 2, 7), 10, equal_rows)
    roles = data["split_role"][:, :num_trials].reshape(-1, len(x))
    return np.mean([transfer_accuracies(fit, x, y, r == 1, r == 2, r == 3, 1000) for r in roles], 0)


def amazon(equal_rows=False):
    """Word presence; 2,000 source rows and the target's first 200 training rows."""
    data = cases.load("amazon_reviews")
    structure = (data[name].astype(int) for name in ("x_indices", "x_indptr"))
    x = sparse.csr_matrix((data["x_data"] > 0, *structure)).toarray().astype(np.float32)
    y, domain, is_test = data["y"].astype(int), data["domain"], data["is_test"] > 0
    fit, scores = tuned_easy_adapt(np.logspace(-2.5, 0, 6), 2, equal_rows), []
    for source, target in itertools.permutations(range(4), 2):
        labeled = (domain == target) & ~is_test
        rows = (domain == source) & ~is_test, labeled & (np.cumsum(labeled) <= 200)
        scores.append(transfer_accuracies(fit, x, y, *rows, (domain == target) & is_test, 100))
    return np.mean(scores, axis=0)


def accuracies():
    print("School, variance explained, shared and pooled:", school_variance().round(1), flush=True)
    landmine()
    for name, run in (("Office-Caltech", office), ("Amazon", amazon)):
        print(f"{name}; EasyAdapt, source, target and pooled:", run().round(1), flush=True)
        print(
            f"  EasyAdapt with all rows weighted alike: {run(equal_rows=True)[0]:.1f}", flush=True
        )


if __name__ == "__main__":
    print(describe_machine())
    accuracies()

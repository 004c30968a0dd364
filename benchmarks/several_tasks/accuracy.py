"""Multi-task learning and supervised transfer: accuracy on the tables in ``JAXTL_DATA``."""

import itertools

import numpy as np
from scipy import sparse
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import normalize, scale

import jaxtl
from benchmarks import cases
from benchmarks.timing import describe_machine
from benchmarks.work import relative_error

SCHOOLS = 139


def school(split):
    """Rows, scores, schools and the training mask."""
    data = cases.load("school")
    return data["x"], data["y"], data["task"].astype(int), data["train_mask"][split] > 0


def explained(predictions, y):
    return 100 * (1 - np.mean((np.asarray(predictions) - y) ** 2) / y.var())


def school_variance():
    """Percent of the test variance that the shared model and a pooled one explain."""
    scores = []
    for x, y, task, train in map(school, range(10)):
        model = jaxtl.fit_multitask_shared(x, y, task, num_tasks=SCHOOLS, mask=train)
        pooled = jaxtl.fit_iwls(x, y, ridge=1 / train.sum(), mask=train)
        test = x[~train], task[~train]
        scores.append(
            [explained(f, y[~train]) for f in (model.predict(*test), pooled.predict(test[0]))]
        )
    return np.mean(scores, axis=0)


def new_school():
    """The same in the other rows of a fifth of the schools, given none of their rows, or one."""
    (x, y, task, _), scores = school(0), []
    for part in range(5):
        new, order = task % 5 == part, np.random.default_rng(part).permutation(len(x))
        first = np.isin(np.arange(len(x)), order[np.unique(task[order], return_index=True)[1]])
        models = (
            jaxtl.fit_multitask_shared(x, y, task, num_tasks=SCHOOLS, mask=mask)
            for mask in (~new, ~new | first)
        )
        test = new & ~first
        scores.append([explained(model.predict(x[test], task[test]), y[test]) for model in models])
    return np.mean(scores, axis=0)


def coefficient_errors(kind, seed):
    """Of the matching fit and the shared: 20 tasks of 30 rows, on 4 of 40 features or rank 2."""
    rng, task = np.random.default_rng(seed), np.arange(600) % 20
    basis = np.eye(4, 40) if kind == "sparse" else rng.normal(size=(2, 40)) / 20**0.5
    truth, x = rng.normal(size=(20, len(basis))) @ basis, rng.normal(size=(600, 40))
    y = np.vecdot(x, truth[task]) + rng.normal(size=600) / 2
    fits = getattr(jaxtl, f"fit_multitask_{kind}"), jaxtl.fit_multitask_shared
    return [relative_error(fit(x, y, task, num_tasks=20).coef, truth) for fit in fits]


def landmine():
    """Mean test AUC over the fields. Every second row of each field and class is for training."""
    data = cases.load("landmine")
    x, y, task = scale(data["x"]), data["y"].astype(int), data["task"].astype(int)
    train = np.zeros(len(y), bool)
    for group in np.unique(2 * task + y):
        train[np.flatnonzero(2 * task + y == group)[::2]] = True
    rows = x[train], y[train], task[train]

    def report(name, logits):
        scores = np.asarray(logits[:, 1])
        tests = (~train & (task == m) for m in range(29))
        print(f"landmine, {name}: {np.mean([roc_auc_score(y[t], scores[t]) for t in tests]):.3f}")

    report("pooled", jaxtl.fit_logistic(x, y, num_classes=2, mask=train).logits(x))
    separate = (
        jaxtl.fit_logistic(x, y, num_classes=2, mask=train & (task == m)) for m in range(29)
    )
    report("separate", np.stack([model.logits(x) for model in separate])[task, np.arange(len(x))])
    for name in ("shared", "sparse", "low_rank"):
        model = getattr(jaxtl, f"fit_multitask_{name}")(*rows, num_tasks=29, num_classes=2)
        report(name, model.logits(x, task))
    graph = jaxtl.knn_graph(scale([rows[0][rows[2] == m].mean(axis=0) for m in range(29)]), k=5)
    report("graph", jaxtl.fit_multitask_graph(*rows, graph, num_classes=2).logits(x, task))


def transfer_accuracies(x, y, source, target, test, penalty, tuned=True):
    """Percent accuracy of EasyAdapt, and of ridge on the source, the target and both."""
    one_hot = np.eye(y.max() + 1)[y]
    sizes, fixed = (source.sum(), target.sum()), {}
    if not tuned:  # The baselines' penalty, with all rows weighted alike.
        fixed = {
            "lam": penalty / 2 / sizes[1],
            "weights": np.repeat([sizes[0] / sizes[1], 1], sizes),
        }
    fit = jaxtl.fit_easy_adapt(x[source], one_hot[source], x[target], one_hot[target], **fixed)
    predictions = [fit.predict(x[test], 1).argmax(axis=1)]
    for rows in (source, target, source | target):
        known, new = (np.pad(x[part], ((0, 0), (0, 1)), constant_values=1) for part in (rows, test))
        ridge = Ridge(penalty, fit_intercept=False).fit(known, one_hot[rows])
        predictions.append(ridge.predict(new).argmax(axis=1))
    return [100 * np.mean(np.asarray(p) == y[test]) for p in predictions]


def office(num_trials=2, tuned=True):
    data = cases.load("office_caltech_surf")
    x, y = normalize(data["x"]), data["y"].astype(int)
    for domain in range(4):
        x[data["domain"] == domain] = scale(x[data["domain"] == domain])
    roles = data["split_role"][:, :num_trials].reshape(-1, len(x))
    return np.mean(
        [transfer_accuracies(x, y, r == 1, r == 2, r == 3, 1000, tuned) for r in roles], 0
    )


def amazon():
    """Word presence; 2,000 source rows and the target's first 200 training rows."""
    data = cases.load("amazon_reviews")
    structure = (data[name].astype(int) for name in ("x_indices", "x_indptr"))
    x = sparse.csr_matrix((data["x_data"] > 0, *structure)).toarray().astype(np.float32)
    y, domain, is_test = data["y"].astype(int), data["domain"], data["is_test"] > 0
    scores = []
    for source, target in itertools.permutations(range(4), 2):
        labeled = (domain == target) & ~is_test
        rows = (domain == source) & ~is_test, labeled & (np.cumsum(labeled) <= 200)
        scores.append(transfer_accuracies(x, y, *rows, (domain == target) & is_test, 100))
    return np.mean(scores, axis=0)


def accuracies():
    print("School, variance explained, shared and pooled:", school_variance().round(1), flush=True)
    print("New schools, with no row and with one:", new_school().round(1), flush=True)
    for kind in ("sparse", "low_rank"):
        errors = np.mean([coefficient_errors(kind, seed) for seed in range(3)], axis=0)
        print(f"Coefficient error, {kind} and shared:", errors.round(2), flush=True)
    landmine()
    for name, run in (("Office-Caltech", office), ("Amazon", amazon)):
        print(f"{name}; EasyAdapt, source, target and pooled:", run().round(1), flush=True)
    print(f"Office-Caltech, EasyAdapt at the others' penalty: {office(tuned=False)[0]:.1f}")


if __name__ == "__main__":
    print(describe_machine())
    accuracies()

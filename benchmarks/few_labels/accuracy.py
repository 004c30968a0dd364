"""Semi-supervised learning: accuracy, and the cost of a solver's step."""

import functools

import jax
import numpy as np
from sklearn import datasets
from sklearn.preprocessing import scale

import jaxtl
from benchmarks import cases
from benchmarks.cases import draw_labels
from benchmarks.few_labels import peers
from benchmarks.timing import describe_machine, time_jaxtl
from benchmarks.work import relative_error


def digits():
    x, y = datasets.load_digits(return_X_y=True)
    return x / 16, y


def usps():
    data = cases.load("usps")
    return (data["x_milli"] / 1000).astype(np.float32), data["y"].astype(int)


def two_gaussians(n=1000, d=5):
    y = np.arange(n) % 2
    return np.random.default_rng(0).normal(size=(n, d)) + 1.2 * y[:, None], y


def standardized(load):
    x, y = load(return_X_y=True)
    return scale(x), y


def methods(x, y):
    """Each method with default settings, as a function from ``labeled`` to every row's class."""
    graph, count = functools.cache(lambda: jaxtl.knn_graph(x)), int(y.max()) + 1

    def on_graph(fit, **settings):
        return lambda labeled: fit(graph(), y, labeled, num_classes=count, **settings).labels

    def on_rows(fit, **settings):
        return lambda labeled: fit(x, y, labeled, num_classes=count, **settings).predict(x)

    return {
        "logistic": lambda labeled: jaxtl.fit_logistic(
            x, y, mask=labeled, num_classes=count
        ).predict(x),
        "propagation": on_graph(jaxtl.fit_label_propagation, lam=0),
        "Poisson": on_graph(jaxtl.fit_poisson_learning),
        "self-training": on_rows(jaxtl.fit_self_training),
        "clusters": on_rows(jaxtl.fit_cluster_labels, num_clusters=count),
        "mixture": on_rows(jaxtl.fit_gaussian_mixture),
        "mixture, labels only": on_rows(jaxtl.fit_gaussian_mixture, unlabeled_weight=0),
    }


def accuracy(classify, y, per_class):
    """On the unlabelled rows, over ten draws of the labels."""
    draws = (draw_labels(y, per_class, seed) for seed in range(10))
    return np.mean([(np.asarray(classify(labeled)) == y)[~labeled].mean() for labeled in draws])


def accuracies():
    problems = [
        ("digits", digits(), 5),
        ("digits", digits(), 1),
        ("two Gaussians", two_gaussians(), 3),
        ("wine", standardized(datasets.load_wine), 3),
        ("breast cancer", standardized(datasets.load_breast_cancer), 3),
    ]
    names = list(methods(*digits()))
    print("\n| table | labels a class |", " | ".join(names), "|\n" + "|---" * 9 + "|")
    for name, (x, y), per_class in problems:
        scores = [accuracy(classify, y, per_class) for classify in methods(x, y).values()]
        print(f"| {name} | {per_class} |", *(f"{100 * s:.1f} |" for s in scores), flush=True)


def usps_accuracy():
    x, y = usps()
    classifiers = methods(x, y)
    for name in ("logistic", "propagation", "Poisson"):
        print(f"USPS, 1 label a class, {name}: {accuracy(classifiers[name], y, 1):.1%}")


def with_prior():
    """Percent accuracy on 3,000 USPS rows, two labels a class: each method without and with it."""
    x, y = (v[:3000] for v in usps())
    graph, prior = jaxtl.knn_graph(x), np.bincount(y) / len(y)

    def score(fit, **settings):
        return 100 * accuracy(
            lambda known: fit(graph, y, known, num_classes=10, **settings).labels, y, 2
        )

    fits = functools.partial(jaxtl.fit_label_propagation, lam=0), jaxtl.fit_poisson_learning
    return np.array([score(fit, class_prior=given) for fit in fits for given in (None, prior)])


def propagation_error():
    x, y = digits()
    graph, labeled = jaxtl.knn_graph(x), draw_labels(y, 5, seed=0)
    for lam in (0, 1e-6, 0.3, 10):
        fit = jaxtl.fit_label_propagation(graph, y, labeled, lam=lam, num_classes=10)
        exact = peers.propagate(graph.to_dense(), np.eye(10)[y], labeled, lam)
        print(f"digits, lam {lam}: {relative_error(fit.scores, exact):.0e} from a dense solve")


def step_cost():
    """Differences two step limits, which removes the fixed cost of a solve."""
    for n in (12_500, 25_000, 50_000, 100_000):
        x, y = two_gaussians(n, 2)
        data = jaxtl.knn_graph(x), y, draw_labels(y, 5, seed=0)
        times = []
        for steps in (20, 220):
            fit = functools.partial(
                jaxtl.fit_label_propagation, lam=0, num_classes=2, max_steps=steps
            )
            run = functools.partial(jax.jit(fit), *data)
            times.append(time_jaxtl(run)[0])
            assert run().info.num_steps == steps
        step = (times[1] - times[0]) / 200
        print(f"{10 * n:,} edges: {1e3 * step:.2f} ms a step, {1e8 * step / n:.1f} ns an edge")


if __name__ == "__main__":
    print(describe_machine())
    if cases.has_data():
        usps_accuracy()
        print("Propagation and Poisson, without and with the prior:", with_prior().round(1))
    step_cost()
    propagation_error()
    accuracies()

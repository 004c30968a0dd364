"""Accuracy of alignment and of joint representations, on real pairs of domains."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.linear_model import RidgeClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import scale

import jaxtl
from benchmarks import cases
from benchmarks.representations.mlp import apply, init
from benchmarks.timing import describe_machine

ALIGNMENTS = {
    "unadapted": None,
    "subspace alignment": functools.partial(jaxtl.fit_subspace_alignment, num_components=80),
    "CORAL, ridge 1": functools.partial(jaxtl.fit_coral, ridge=1.0),
    "CORAL, default": jaxtl.fit_coral,
    "TCA": functools.partial(jaxtl.fit_tca, num_components=80),
    "TCA, 500 kernel features": functools.partial(
        jaxtl.fit_tca, num_components=80, kernel_features=500
    ),
}
CHOICES = {
    "unadapted": None,
    "CORAL": jaxtl.fit_coral,
    "subspace alignment": functools.partial(jaxtl.fit_subspace_alignment, num_components=30),
    "linear transport": jaxtl.fit_linear_transport,
    "transport": jaxtl.fit_transport,
    "transport at 0.03": functools.partial(jaxtl.fit_transport, epsilon=0.03),
}
STRENGTHS = (0.1, 1.0)
BATCH, STEPS, TUNING_STEPS, LABELS_A_CLASS = 64, 3000, 200, 5
ADAM = optax.adam(1e-3)


def office_pairs(name):
    """Every ordered pair of domains, each standardised. Word counts become shares first."""
    data = cases.load(name)
    x = data["x"] / data["x"].sum(axis=1, keepdims=True) if "surf" in name else data["x"]
    members = data["domain"] == np.unique(data["domain"])[:, None]
    domains = [(scale(x[rows]), data["y"][rows].astype(int)) for rows in members]
    return [cases.Case(*a, *b) for a, b in itertools.permutations(domains, 2)]


def reduced_pairs(name="office_caltech_surf"):
    """The same, on each pair's first 100 principal components."""
    for source, y_source, target, y_target in office_pairs(name):
        pca = PCA(100, svd_solver="covariance_eigh").fit(np.vstack([source, target]))
        yield cases.Case(pca.transform(source), y_source, pca.transform(target), y_target)


def ridge_after(align, x, y, x_unlabeled, x_new):
    if align:
        fit = align(x, x_unlabeled)
        x, x_new = fit.transform_source(x), fit.transform_target(x_new)
    return RidgeClassifier(1000).fit(x, y).predict(x_new)


def ridge_accuracy(align, source, y_source, target, y_target):
    return 100 * np.mean(ridge_after(align, source, y_source, target, target) == y_target)


def circular_choices(name):
    """Mean accuracy of each choice, of circular validation's, and of the best for each pair."""
    accuracies, risks = [], []
    for pair in reduced_pairs(name):
        accuracies.append([ridge_accuracy(align, *pair) for align in CHOICES.values()])
        methods = (functools.partial(ridge_after, align) for align in CHOICES.values())
        risks.append([jaxtl.circular_risk(method, *pair[:3], num_classes=10) for method in methods])
    chosen = np.choose(np.argmin(risks, axis=1), np.transpose(accuracies))
    means = dict(zip(CHOICES, np.mean(accuracies, axis=0), strict=True))
    return means | {"circular choice": chosen.mean(), "best": np.max(accuracies, axis=1).mean()}


def office_caltech_accuracy(align):
    """Percent accuracy of 1-NN over the twelve pairs, with whole domains."""
    scores = []
    for source, y_source, target, y_target in office_pairs("office_caltech_surf"):
        if align:
            fit = align(source, target)
            source, target = fit.transform_source(source), fit.transform_target(target)
        scores.append(KNeighborsClassifier(1).fit(source, y_source).score(target, y_target))
    return 100 * np.mean(scores)


def digit_domains():
    """USPS's training rows, averaged down to 8 x 8, and scikit-learn's digits, both in [0, 1]."""
    usps, (x, y) = cases.load("usps"), load_digits(return_X_y=True)
    train = usps["is_test"] == 0
    small = usps["x_milli"][train].reshape(-1, 8, 2, 8, 2).mean(axis=(2, 4)).reshape(-1, 64)
    return cases.Case(small / 2000 + 0.5, usps["y"][train].astype(int), x / 16, y)


def features(params, x):
    return jax.nn.relu(apply(params["trunk"], x))


def nll(params, x, y):
    logits = apply(params["head"], features(params, x))
    return jaxtl.weighted_nll(logits, y, likelihood="categorical")


def mmd(params, source, target, strength):
    return strength * jaxtl.squared_mmd(source, target)


def dann(params, source, target, strength):
    both = jaxtl.reverse_gradient(jnp.concatenate([source, target]), scale=strength)
    is_target = np.arange(2 * BATCH) >= BATCH
    return jaxtl.weighted_nll(apply(params["critic"], both), is_target, likelihood="bernoulli")


def information(params, source, target, strength):
    return strength * jaxtl.information_penalty(apply(params["head"], target))


def digit_trial(case, *, seed):
    """Each method's accuracy on the target rows whose labels no method was given."""
    *keys, label_key, train_key = jax.random.split(jax.random.key(seed), 5)
    sizes = {"trunk": (64, 128, 64), "head": (64, 10), "critic": (64, 64, 1)}
    start = {name: init(key, sizes[name]) for name, key in zip(sizes, keys, strict=True)}
    draws = jax.random.uniform(label_key, case.y_target.shape)
    _, labeled = jax.lax.top_k(draws + (case.y_target == jnp.arange(10)[:, None]), LABELS_A_CLASS)
    few = case.x_target[labeled.ravel()], case.y_target[labeled.ravel()]
    test = jnp.ones(len(draws), bool).at[labeled].set(False)

    def fit(penalty=None, strength=0.0):
        def objective(params, key):
            source_key, target_key = jax.random.split(key)
            x, y = jaxtl.sample_batch(source_key, case[:2], batch_size=BATCH)
            if penalty is None:
                return nll(params, x, y)
            z = jaxtl.sample_batch(target_key, case.x_target, batch_size=BATCH)
            both = features(params, x), features(params, z)
            return nll(params, x, y) + penalty(params, *both, strength)

        return jaxtl.train(objective, start, optimizer=ADAM, num_steps=STEPS, key=train_key)

    def tune(params, trainable=None):
        return jaxtl.train(
            lambda p, _: nll(p, *few),
            params,
            optimizer=ADAM,
            num_steps=TUNING_STEPS,
            trainable=trainable,
        )

    def source_free(params):
        """Liang et al. (2020): the source's head is frozen, and the trunk sees only the target."""

        def objective(params, key):
            z = jaxtl.sample_batch(key, case.x_target, batch_size=BATCH)
            return information(params, None, features(params, z), 1.0)

        trunk = {name: name == "trunk" for name in sizes}
        return jaxtl.train(
            objective, params, optimizer=ADAM, num_steps=STEPS, key=train_key, trainable=trunk
        )

    def score(result):
        guess = apply(result.params["head"], features(result.params, case.x_target)).argmax(axis=1)
        return 100 * jnp.mean(guess == case.y_target, where=test), result.info

    source_only, head = fit(), {name: name == "head" for name in sizes}
    return {
        "source only": score(source_only),
        **{f"MMD, {s}": score(fit(mmd, s)) for s in STRENGTHS},
        **{f"DANN, {s}": score(fit(dann, s)) for s in STRENGTHS},
        **{f"information, {s}": score(fit(information, s)) for s in STRENGTHS},
        "information, source-free": score(source_free(source_only.params)),
        "target labels only": score(tune(start)),
        "fine-tuned head": score(tune(source_only.params, head)),
        "fine-tuned network": score(tune(source_only.params)),
    }


if __name__ == "__main__":
    print(describe_machine())
    for name, align in ALIGNMENTS.items():
        print(f"Office-Caltech, {name}: {office_caltech_accuracy(align):.1f}", flush=True)
    for name in ("office_caltech_surf", "office_googlenet"):
        print(name, {k: round(float(v), 1) for k, v in circular_choices(name).items()}, flush=True)
    result = jaxtl.sweep(digit_trial, {"seed": range(5)})(digit_domains())
    for name, (accuracy, _) in result.value.items():
        print(f"USPS to digits, {name}: {accuracy.mean():.1f} ± {accuracy.std(ddof=1):.1f}")

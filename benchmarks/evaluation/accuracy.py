"""Coverage, false alarms, power and published figures. All but the Gaussians need JAXTL_DATA."""

import warnings

import jax
import numpy as np
from sklearn.linear_model import LinearRegression, LogisticRegression

import jaxtl
from benchmarks import cases


def risk_summary(trials):
    """From (estimate, truth): coverage, width over the truth, and error over the source mean's."""
    value, low, high, source, reliable, truth = np.array(
        [[r.value, r.low, r.high, r.source_value, r.reliable, truth] for r, truth in trials]
    ).T
    return {
        "coverage": np.mean((low <= truth) & (truth <= high)),
        "width": np.median((high - low) / truth),
        "error": np.median(abs(value - truth)) / np.median(abs(source - truth)),
        "reliable": reliable.mean(),
    }


def gaussian_risk(seed):
    """The squared error of the best line for x + x² / 2: skewed, and growing with the shift."""
    rng = np.random.default_rng(seed)
    x, target = rng.normal(size=(2, 1000, 5))
    target[:, 0] += 0.8
    losses = ((x[:, 0] ** 2 - 1) / 2 + 0.5 * rng.normal(size=1000)) ** 2
    truth = (0.8**4 + 4 * 0.8**2 + 2) / 4 + 0.25
    return jaxtl.estimate_risk(x, losses, target, key=jax.random.key(seed)), truth


def wide_risk(seed):
    """A hundred columns that each move by 0.1, and a loss that grows along their sum."""
    x, target = np.random.default_rng(seed).normal(size=(2, 500, 100))
    losses = x.sum(axis=1) ** 2 / 100
    return jaxtl.estimate_risk(x, losses, target + 0.1, key=jax.random.key(seed)), 2.0


def table_risk(draw, seed):
    """Least squares on half the source, with at most 1,000 other rows of each domain."""
    (x, y, target, y_target), rng = draw(seed), np.random.default_rng(seed)
    train, held = np.array_split(rng.permutation(len(x)), 2)
    model, held, some = (
        LinearRegression().fit(x[train], y[train]),
        held[:1000],
        rng.permutation(len(target))[:1000],
    )
    losses = (model.predict(x[held]) - y[held]) ** 2
    truth = np.mean((model.predict(target) - y_target) ** 2)
    return jaxtl.estimate_risk(x[held], losses, target[some]), truth


def airfoil_coverage(seed):
    """With no shift, unweighted under the shift, and with logistic weights."""
    (x, y, target, y_target), (all_x, all_y) = cases.airfoil(seed), cases.airfoil_table()
    rest = np.array_split(np.random.default_rng(seed).permutation(len(all_x)), 2)[1]
    train, held = np.array_split(np.arange(len(x)), 2)
    model = LinearRegression().fit(x[train], y[train])
    scores, shifted, same = (
        abs(model.predict(a) - b)
        for a, b in ((x[held], y[held]), (target, y_target), (all_x[rest], all_y[rest]))
    )
    ratio = jaxtl.fit_logistic_ratio(x, target)
    weights = {"weights": np.asarray(ratio.weights)[held], "new_weights": ratio.ratio(target)}
    plain, weighted = (
        np.asarray(jaxtl.conformal_threshold(scores, coverage=0.9, **k)) for k in ({}, weights)
    )
    return np.mean(same <= plain), np.mean(shifted <= plain), np.mean(shifted <= weighted)


NULLS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "Cauchy": lambda rng, shape: rng.standard_cauchy(shape),
    "ties": lambda rng, shape: rng.poisson(0.5, shape),
}
CHANGES = {
    "none": lambda t: t[:, 0],
    "mean + 0.3": lambda t: t[:, 0] + 0.3,
    "spread x 1.3": lambda t: 1.3 * t[:, 0],
    "correlation 0.3": lambda t: 0.3 * t[:, 1] + 0.91**0.5 * t[:, 0],
}


@jax.jit
def p_values(source, target, key):
    test = jaxtl.shift_test(source, target, key=key)
    return test.p_value, test.column_p_values.min(), test.column_p_values[0]


def alarms(null, change, seeds, n=300, d=10):
    """How often p is at most 0.05: for the table, for any column, and for the changed one."""
    found = []
    for seed in seeds:
        source, target = NULLS[null](np.random.default_rng(seed), (2, n, d)).astype(float)
        target[:, 0] = CHANGES[change](target)
        found.append(np.array(p_values(source, target, jax.random.key(seed))) <= 0.0501)
    return np.mean(found, axis=0)


def usps_shares(seeds):
    """The L1 error of the shares, and of counting predictions; coverage; how often reliable."""
    data, found = cases.load("usps"), []
    x, y = data["x_milli"] / 1000, data["y"].astype(int)
    for seed in seeds:
        rng = np.random.default_rng(seed)
        train, held, rest = np.split(rng.permutation(len(x)), [500, 2500])
        chance = (rng.dirichlet(np.full(10, 0.3)) / np.bincount(y[rest]))[y[rest]]
        target = rng.choice(rest, 1000, p=chance / chance.sum())
        model = LogisticRegression(max_iter=500).fit(x[train], y[train])
        scores = model.decision_function(x)
        fit = jaxtl.fit_label_shift(scores[held], y[held], scores[target])
        truth, counted = (
            np.bincount(v, minlength=10) / 1000 for v in (y[target], scores[target].argmax(1))
        )
        covered = (fit.low - 1e-6 <= truth) & (truth <= fit.high)
        found.append(
            [abs(fit.prior - truth).sum(), abs(counted - truth).sum(), covered.mean(), fit.reliable]
        )
    return np.mean(found, axis=0)


def hospitals(seed=0):
    """For each, the fit from Cleveland's cross-validated scores, and the true share of the ill."""
    import pandas as pd
    from sklearn.model_selection import StratifiedKFold, cross_val_predict

    table = cases.table("heart_disease")
    names = ["age", "sex", "cp", "trestbps", "restecg", "thalch", "exang", "oldpeak"]
    x = pd.get_dummies(table[names].astype({"exang": float})).astype(float)
    y, own = (table.num > 0).astype(int), table.dataset == "Cleveland"
    x = ((x - x[own].mean()) / x[own].std()).fillna(0)
    model, folds = (
        LogisticRegression().fit(x[own], y[own]),
        StratifiedKFold(10, shuffle=True, random_state=seed),
    )
    held = cross_val_predict(model, x[own], y[own], cv=folds, method="predict_log_proba")
    return {
        name: (
            jaxtl.fit_label_shift(held, y[own], model.predict_log_proba(rows)),
            y[rows.index].mean(),
        )
        for name, rows in x[~own].groupby(table.dataset)
    }


def lalonde(sample="cps"):
    """The effect of training on earnings, in dollars."""
    table = cases.table("lalonde").assign(u74=lambda t: t.re74 == 0, u75=lambda t: t.re75 == 0)
    treated, others = (table[table["sample"] == name] for name in ("nsw_treated", sample))
    fit = jaxtl.fit_entropy_balancing(
        *(t.drop(columns=["sample", "treat", "re78"]) for t in (others, treated))
    )
    return treated.re78.mean() - np.average(others.re78, weights=fit.weights)


def main():
    warnings.simplefilter("ignore", UserWarning)
    np.set_printoptions(precision=3, legacy="1.25")

    def show(name, summary):
        print(f"risk, {name}:", {k: round(float(v), 2) for k, v in summary.items()}, flush=True)

    show("Gaussians", risk_summary(map(gaussian_risk, range(300))))
    show("100 columns", risk_summary(map(wide_risk, range(100))))
    for null, change in [
        *((k, "none") for k in NULLS),
        *(("normal", k) for k in list(CHANGES)[1:]),
    ]:
        print(
            f"alarms, {null}, {change}:",
            alarms(null, change, range(400 if change == "none" else 100)),
            flush=True,
        )
    if cases.has_data():
        for draw in (
            cases.airfoil,
            cases.airfoil_unshifted,
            cases.abalone,
            cases.california,
            cases.wine,
        ):
            show(draw.__name__, risk_summary(table_risk(draw, seed) for seed in range(60)))
        print("airfoil coverage:", np.mean([airfoil_coverage(seed) for seed in range(500)], axis=0))
        print("USPS:", usps_shares(range(20)))
        for name, (fit, truth) in hospitals().items():
            print(name, np.array([truth, fit.prior[1], fit.low[1], fit.high[1]]), fit.reliable)
        print(f"LaLonde: {lalonde():.1f} from CPS, {lalonde('psid'):.1f} from PSID")


if __name__ == "__main__":
    main()

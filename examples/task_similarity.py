"""Learns which tasks are alike, by gradient descent on the validation loss."""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxtl

TASKS, FEATURES = 12, 10
rng = np.random.default_rng(0)
group = np.arange(TASKS) // 4  # The fit is never told this.
truth = rng.normal(size=(3, FEATURES))[group] + 0.1 * rng.normal(size=(TASKS, FEATURES))


def draw(rows_per_task):
    xs = rng.normal(size=(TASKS, rows_per_task, FEATURES))
    return jaxtl.stack_tasks(
        (x, x @ w + 0.5 * rng.normal(size=len(x))) for x, w in zip(xs, truth, strict=True)
    )


train, validation, test = draw(6), draw(10), draw(200)  # Fewer training rows than features.


def error(model, x, y, task):
    return jaxtl.multitask_risk((model.predict(x, task) - y) ** 2, task, num_tasks=TASKS) / TASKS


def objective(log_similarity):  # Logarithms keep the similarities positive.
    model = jaxtl.fit_multitask_graph(*train, jnp.exp(log_similarity), lam=0.01, ridge=1e-3)
    errors = jnp.stack([error(model, *validation), error(model, *test)])
    return jnp.log(errors[0]), errors


gradient = jax.jit(jax.grad(objective, has_aux=True))
log_similarity, history = jnp.zeros((TASKS, TASKS)), []
for _ in range(150):
    slope, errors = gradient(log_similarity)
    log_similarity -= 10 * slope
    history.append(errors)
history, similarity = np.array(history), np.exp(log_similarity)
np.fill_diagonal(similarity, np.nan)  # A task's similarity to itself has no effect.
print(f"Test squared error: {history[0, 1]:.2f} with equal ties, {history[-1, 1]:.2f} when learnt")

figure, (left, right) = plt.subplots(1, 2, figsize=(9.5, 4), layout="constrained")
left.semilogy(history, label=["validation", "test"])
left.axhline(0.25, color="0.5", linestyle=":", label="noise")
left.set(xlabel="gradient step", ylabel="mean squared error")
left.legend()
figure.colorbar(right.imshow(similarity, norm="log"), label="similarity")
right.set(xlabel="task", ylabel="task", title="Learnt from three groups of four tasks")
path = sys.argv[1] if len(sys.argv) > 1 else "task_similarity.png"
figure.savefig(path, dpi=110)
print(f"Saved {path}")

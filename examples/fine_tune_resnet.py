"""Fine-tunes an ImageNet ResNet-18 on five digits a class, beside a linear head and no pretraining.

It needs the ``pretrained`` extra. It downloads timm/resnet18.a1_in1k (Wightman et al. 2021; 47 MB)
from the Hugging Face hub, or reads its model.safetensors from the folder that you name.
"""

import argparse
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from sklearn.datasets import load_digits

import jaxtl

MODEL, FILE, SIDE = "timm/resnet18.a1_in1k", "model.safetensors", 32


class Unit(nnx.Module):
    """A convolution and its BatchNorm. Inside a loop on a CPU, nnx.Conv is eight times slower."""

    def __init__(self, inputs, outputs, size, stride, rngs):
        kernel = nnx.initializers.he_normal()(rngs.params(), (size, size, inputs, outputs))
        self.kernel, self.stride = nnx.Param(kernel), stride
        self.norm = nnx.BatchNorm(outputs, momentum=0.8, rngs=rngs)

    def __call__(self, x):
        kernel, side, step = self.kernel[...], -(-x.shape[1] // self.stride), self.stride
        edge, taps = len(kernel) // 2, range(len(kernel))
        if x.shape[1] == 1:  # The other taps would see only padding.
            return self.norm(x @ kernel[edge, edge])
        x = jnp.pad(x, ((0, 0), (edge, edge), (edge, edge), (0, 0)))
        patches = [x[:, i::step, j::step][:, :side, :side] for i in taps for j in taps]
        return self.norm(jnp.concatenate(patches, axis=-1) @ kernel.reshape(-1, kernel.shape[-1]))

    def load(self, weights, conv, norm):
        self.kernel[...] = weights[f"{conv}.weight"].transpose(2, 3, 1, 0)
        own = self.norm.scale, self.norm.bias, self.norm.mean, self.norm.var
        for v, name in zip(own, ("weight", "bias", "running_mean", "running_var"), strict=True):
            v[...] = weights[f"{norm}.{name}"]


class Block(nnx.Module):
    def __init__(self, inputs, outputs, rngs):
        self.first = Unit(inputs, outputs, 3, outputs // inputs, rngs)
        self.second = Unit(outputs, outputs, 3, 1, rngs)
        self.shortcut = Unit(inputs, outputs, 1, 2, rngs) if outputs > inputs else None

    def __call__(self, x):
        skipped = self.shortcut(x) if self.shortcut else x
        return nnx.relu(skipped + self.second(nnx.relu(self.first(x))))


class ResNet(nnx.Module):
    def __init__(self, rngs):
        widths = np.repeat([64, 128, 256, 512], 2).tolist()
        self.stem = Unit(3, 64, 7, 2, rngs)
        self.blocks = nnx.List(
            Block(a, b, rngs) for a, b in zip([64, *widths], widths, strict=False)
        )
        self.head = nnx.Linear(512, 10, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(nnx.relu(self.stem(x)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(axis=(1, 2)))


def pretrained(folder):
    try:
        weights = load_file(Path(folder, FILE) if folder else hf_hub_download(MODEL, FILE))
    except OSError as error:
        sys.exit(
            f"Download {FILE} from https://huggingface.co/{MODEL}, and name its folder. {error}"
        )
    model = ResNet(nnx.Rngs(0))
    model.stem.load(weights, "conv1", "bn1")
    for i, block in enumerate(model.blocks):
        name = f"layer{i // 2 + 1}.{i % 2}"
        block.first.load(weights, f"{name}.conv1", f"{name}.bn1")
        block.second.load(weights, f"{name}.conv2", f"{name}.bn2")
        if block.shortcut:
            block.shortcut.load(weights, f"{name}.downsample.0", f"{name}.downsample.1")
    return model


def all_but(model, frozen):
    """Flags that freeze so many of the eight blocks, and with any of them the stem."""
    held = [model.stem, *model.blocks[:frozen]] if frozen else []
    return jax.tree.map(
        lambda part: not any(part is v for v in held),
        model,
        is_leaf=lambda part: isinstance(part, Unit | Block),
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?")
imagenet = pretrained(parser.parse_args().folder)

pixels, y = load_digits(return_X_y=True)
images = jax.image.resize(pixels.reshape(-1, 8, 8, 1) / 16, (len(y), SIDE, SIDE, 1), "bilinear")
images = (jnp.tile(images, (1, 1, 1, 3)) - 0.45) / 0.225  # About ImageNet's mean and deviation.
order = np.random.default_rng(0).permutation(len(y))
by_class = np.stack([order[y[order] == digit][:60] for digit in range(10)], axis=1).ravel()
train, held_out, test = np.split(by_class, [50, 100])


def loss(model, rows):
    return jaxtl.weighted_nll(model(images[rows]), y[rows], likelihood="categorical")


def validate(model):
    model.eval()  # On a copy.
    return loss(model, held_out)


def trial(*, start, rate):
    model, frozen = STARTS[start]
    fit = jaxtl.train(
        lambda model, key: loss(model, train),
        model,
        optimizer=optax.adamw(rate),
        num_steps=40,
        trainable=all_but(model, frozen),
        validate=validate,
        validate_every=5,
        patience=2,
    )
    fit.params.eval()
    accuracy = jnp.mean(fit.params(images[test]).argmax(axis=1) == y[test])
    return jnp.nanmin(fit.validation_losses), accuracy, fit.best_step


STARTS = {
    "from scratch": (ResNet(nnx.Rngs(0)), 0),
    "nothing frozen": (imagenet, 0),
    "4 blocks frozen": (imagenet, 4),
    "6 blocks frozen": (imagenet, 6),
    "linear head": (imagenet, 8),
}
grid = {"start": [*STARTS], "rate": [3e-4, 3e-3, 3e-2]}
found = jaxtl.sweep(trial, grid, chunk={"rate": 1})()  # So each stops in its own time.
accuracies = {}
for start in STARTS:
    settings, (_, accuracies[start], step) = found.sel(start=start).best(lambda value: value[0])
    print(f"{start:>16}: {accuracies[start]:.1%} at rate {settings['rate']:.0e}, step {step}")
plain = jaxtl.fit_logistic(pixels[train], y[train], num_classes=10).predict(pixels[test])
print(f"{'pixels alone':>16}: {np.mean(plain == y[test]):.1%}, by logistic regression")

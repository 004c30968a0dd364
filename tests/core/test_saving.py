"""The file format. ``test_pitfalls`` also saves every function's result, alone and batched."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtl
from jaxtl._src.core.results import TYPES
from tests import catalog

# Written once, and never again: each later version of jaxtl must open it.
VERSION_1 = Path(__file__).with_name("saved") / "version-1.npz"
ADAM = optax.adam(0.1)


def objective(params, key):
    return jnp.sum((params["w"] - jax.random.normal(key, (2,))) ** 2)


def manifest_of(path):
    with np.load(path, allow_pickle=False) as archive:
        return json.loads(dict(archive)["manifest"].item())


@pytest.fixture
def path(tmp_path):
    jaxtl.save(tmp_path / "result.npz", {"old": jnp.arange(500.0)})
    return tmp_path / "result.npz"


def test_version_1_gives_the_outputs_that_it_gave_when_saved():
    saved = jaxtl.load(VERSION_1)
    for name, expected in saved["outputs"].items():
        found = catalog.output(saved["results"][name], saved["z"])
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5, err_msg=name)
    assert saved["results"]["sweep"].mean("key").best()[0]["tau"] == 0
    trained = saved["results"]["train"]
    resumed = jaxtl.train(
        objective, trained.params, optimizer=ADAM, num_steps=2, opt_state=trained.opt_state
    )
    assert resumed.opt_state[0].count == 5


def test_every_type_of_result_is_in_a_kept_file():
    text = "".join(json.dumps(manifest_of(file)) for file in VERSION_1.parent.iterdir())
    missing = [n for n, kind in TYPES.items() if f'"{n}"' not in text and not kind.__subclasses__()]
    assert missing == []


def test_containers_keys_and_types_come_back_as_they_were(path):
    saved = {
        3: [1, 2.5, "text", None, True, float("inf")],
        ("a", 1): (np.float64(0.1), np.array(["x", "yz"]), np.zeros((0, 2), np.uint8)),
        "arrays": [jnp.ones(2, jnp.bfloat16), jax.random.split(jax.random.key(3))],
    }
    jaxtl.save(path, saved)
    loaded = jaxtl.load(path)
    assert list(loaded) == list(saved) and loaded[3] == saved[3]
    for key in list(saved)[1:]:
        assert type(loaded[key]) is type(saved[key])
        for found, expected in zip(loaded[key], saved[key], strict=True):
            assert found.dtype == expected.dtype and (found == expected).all()


def test_a_swept_model_predicts_alike_in_another_process(path):
    x = np.arange(12.0).reshape(6, 2) ** 2 + 1e9
    fits = jax.vmap(lambda r: jaxtl.fit_iwls(x, np.arange(6), ridge=r))(jnp.array([0.0, 9.0]))
    jaxtl.save(path, [fits, x, fits.predict(x)])
    script = (
        "import sys, jaxtl; m, x, y = jaxtl.load(sys.argv[1]); assert (m.predict(x) == y).all()"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)


def test_float64_is_never_narrowed_in_silence(path):
    with jax.enable_x64():
        jaxtl.save(path, jnp.array(0.1))
        assert jaxtl.load(path).item() == 0.1
    with pytest.raises(ValueError, match=r"float64 .*jax_enable_x64"):
        jaxtl.load(path)


def test_a_truncated_damaged_or_foreign_file_is_refused(path):
    whole = path.read_bytes()
    damaged = whole[:900] + b"x" + whole[901:]
    for content in (b"", whole[:20], whole[: len(whole) // 2], whole[:-5], damaged, b"a,b\n1,2\n"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="truncated, damaged or not a jaxtl file"):
            jaxtl.load(path)
    for arrays in ({"x": [1]}, {"manifest": "{}"}, {"manifest": np.array({}, object)}):
        np.savez(path, **arrays)
        with pytest.raises(ValueError, match="not a jaxtl file"):
            jaxtl.load(path)


def test_a_newer_version_is_refused(path):
    assert manifest_of(path)["version"] == 1
    np.savez(path, manifest=json.dumps(manifest_of(path) | {"version": 2}))
    with pytest.raises(ValueError, match=r"version 2, .*upgrade jaxtl"):
        jaxtl.load(path)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    before = path.read_bytes()
    with pytest.raises(TypeError, match=r"result\[1\] is a function"):
        jaxtl.save(path, [1, objective])
    with pytest.raises(TypeError, match="result is traced"):
        jax.jit(lambda x: jaxtl.save(path, x))(1.0)
    with pytest.raises(TypeError, match="path is a dict"):
        jaxtl.save({}, path)
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        jaxtl.save(path / "below", 1)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        jaxtl.save(path, 1)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]

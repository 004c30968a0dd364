"""The file format. The catalogue also saves every function's result, alone and batched."""

import dataclasses
import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtl
from jaxtl._src.saving.migrations import VERSION


def manifest_of(path):
    with np.load(path, allow_pickle=False) as archive:
        return json.loads(dict(archive)["manifest"].item())


@pytest.fixture
def path(tmp_path):
    jaxtl.save(tmp_path / "result.npz", {"old": jnp.arange(500.0)})
    return tmp_path / "result.npz"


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
    assert manifest_of(path)["version"] == VERSION
    np.savez(path, manifest=json.dumps(manifest_of(path) | {"version": VERSION + 1}))
    with pytest.raises(ValueError, match=rf"version {VERSION + 1}, .*upgrade jaxtl"):
        jaxtl.load(path)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    before = path.read_bytes()
    with pytest.raises(TypeError, match=r"result\[1\] is a function"):
        jaxtl.save(path, [1, manifest_of])
    with pytest.raises(TypeError, match="result is traced"):
        jax.jit(lambda x: jaxtl.save(path, x))(1.0)
    with pytest.raises(TypeError, match="path is a dict"):
        jaxtl.save({}, path)
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        jaxtl.save(path / "below", 1)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=f"No space.*{path.name}"):
        jaxtl.save(path, 1)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_a_manifest_that_makes_no_sense_is_refused(path):
    result = {"kind": "result", "tag": "jaxtl/info", "fields": {"converged": True}}
    for version, root in (
        *((2, result), (2, result | {"tag": "jaxtl/unheard-of"}), (0, 1), ("2", 1)),
        *((1, result), (1, {"kind": "result", "type": "Unheard", "fields": {}}), (1, {})),
    ):
        np.savez(path, manifest=json.dumps({"format": "jaxtl", "version": version, "root": root}))
        with pytest.raises(ValueError, match="damaged or not a jaxtl file"):
            jaxtl.load(path)


def test_a_result_of_ones_own_is_saved_under_its_tag(path):
    class Before(jaxtl.Result, tag="tests/renamed"):
        value: jax.Array
        _value: jax.Array
        unit: str = dataclasses.field(metadata={"static": True})

    jaxtl.save(path, Before(value=jnp.ones(2), _value=jnp.zeros(1), unit="kg"))

    class After(Before, tag="tests/renamed"):
        pass

    loaded = jaxtl.load(path)
    assert type(loaded) is After and loaded.unit == "kg"
    assert (loaded.value.tolist(), loaded._value.tolist()) == ([1, 1], [0])

    class Changed(Before, tag="tests/renamed"):
        more: int

    with pytest.raises(ValueError, match=r"tagged 'tests/renamed' .*define or import that class"):
        jaxtl.load(path)


def test_two_classes_of_one_name_are_never_confused(path):
    first = type("Twin", (jaxtl.Result,), {"__module__": "a"})
    jaxtl.save(path, first())
    type("Twin", (jaxtl.Result,), {"__module__": "b"})
    with pytest.raises(ValueError, match="could not be loaded again"):
        jaxtl.save(path, first())
    with pytest.raises(ValueError, match=r"2 subclasses .*give each its own tag"):
        jaxtl.load(path)
    with pytest.raises(ValueError, match="tag is 'jaxtl/info'"):
        type("Impostor", (jaxtl.Result,), {}, tag="jaxtl/info")


def test_a_flipped_bit_is_noticed_or_harmless(tmp_path):
    path, value = tmp_path / "small.npz", {"a": np.arange(30.0)}
    jaxtl.save(path, value)
    whole = path.read_bytes()
    for place in range(len(whole)):
        for bit in (0, 3):
            path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :])
            try:
                np.testing.assert_equal(jaxtl.load(path), value)
            except ValueError as error:
                assert "damaged" in str(error)


def test_saving_keeps_the_mode_and_refuses_what_would_not_load(path):
    path.chmod(0o600)
    jaxtl.save(path, [1])
    assert path.stat().st_mode & 0o777 == 0o600
    for value in (np.ma.masked_array([1], [True]), np.zeros(1, [("a", int)])):
        with pytest.raises(TypeError, match="result is a"):
            jaxtl.save(path, value)
    assert jaxtl.load(path) == [1]

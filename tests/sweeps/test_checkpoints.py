import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxtl
from jaxtl._src.sweeps.checkpoints import Store

SCRIPT = """
import os, signal, sys
import jax, numpy as np, jaxtl

def trial(x, *, name, key):
    return jaxtl.fit_iwls(x, len(name) * x + jax.random.normal(key, x.shape)), key

def run(folder, x=np.arange(9.0), seed=0, fn=trial):
    grid = {"name": ["a", "bc"], "key": jax.random.split(jax.random.key(seed), 6)}
    return jaxtl.sweep(fn, grid, chunk={"key": 2}, checkpoint=folder)(x)

if __name__ == "__main__":  # It is killed between writing its fifth part and renaming it.
    sync = os.fsync
    os.fsync = lambda f: (
        os.kill(os.getpid(), signal.SIGKILL) if len(os.listdir(sys.argv[1])) > 4 else sync(f))
    run(sys.argv[1])
"""
exec(SCRIPT, script := {"__name__": "script"})
run = script["run"]


@pytest.fixture
def written(monkeypatch):
    parts, write = [], Store.write
    monkeypatch.setattr(Store, "write", lambda *args: parts.append(args[1][0] // 2) or write(*args))
    return parts


def assert_same(first, second):
    np.testing.assert_array_equal(first.value[0].coef, second.value[0].coef)
    assert (first.value[1] == second.value[1]).all()


@pytest.mark.slow
def test_a_killed_run_resumes(tmp_path, written):
    assert subprocess.run([sys.executable, "-c", SCRIPT, tmp_path]).returncode == -9
    assert_same(run(tmp_path), run(None))
    assert written == [1, 2]


def test_a_damaged_part_is_computed_again(tmp_path, written):
    whole, files = run(tmp_path), sorted(tmp_path.iterdir())
    files[0].write_bytes(files[0].read_bytes()[:-40])
    files[4].write_bytes(files[3].read_bytes())
    assert_same(run(tmp_path), whole)
    assert written[6:] == [0, 1]


def test_another_sweep_is_refused_and_nothing_is_touched(tmp_path):
    def scaled(factor):
        return lambda x, **k: script["trial"](jax.numpy.asarray(factor) * x, **k)

    run(tmp_path, fn=scaled(np.ones(9)))
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for change, what in (
        ({"x": np.ones(9)}, "data"),
        ({"seed": 1}, "grid"),
        ({"fn": scaled(np.arange(9.0))}, "function"),
    ):
        with pytest.raises(ValueError, match=f"from a sweep with different {what}"):
            run(tmp_path, **{"fn": scaled(np.ones(9))} | change)
    assert before == {file: file.read_bytes() for file in tmp_path.iterdir()}


def test_a_folder_that_will_not_do(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path / "notes.txt", tmp_path / "no" / "such"):
        with pytest.raises(OSError, match=r"checkpoint is .*cannot be written"):
            jaxtl.sweep(lambda *, a: a, {"a": [1.0]}, checkpoint=path)
    with pytest.raises(ValueError, match=r"holds 'notes\.txt'"):
        run(tmp_path)


def test_an_edited_helper_is_another_function(tmp_path):
    helpers = {"f": jax.numpy.sin}
    sweep = jaxtl.sweep(lambda *, a: helpers["f"](a), {"a": [1.0, 2.0]}, checkpoint=tmp_path)
    sweep()
    helpers["f"] = jax.numpy.cos
    with pytest.raises(ValueError, match="different function"):
        sweep()


def test_a_callback_is_refused_but_printing_is_not(tmp_path, capsys):
    def called_back(*, a):
        return jax.pure_callback(
            np.sin, jax.ShapeDtypeStruct((), a.dtype), a, vmap_method="expand_dims"
        )

    with pytest.raises(ValueError, match="cannot vouch for fn, whose pure_callback"):
        jaxtl.sweep(called_back, {"a": [1.0]}, checkpoint=tmp_path)()
    jaxtl.sweep(lambda *, a: jax.debug.print("at {}", a) or a, {"a": [1.0]}, checkpoint=tmp_path)()
    jax.effects_barrier()
    assert "at 1" in capsys.readouterr().out


def test_a_folder_from_before_functions_were_read_at_each_call_is_refused(tmp_path):
    (old := tmp_path / ("0123456789ab-" * 3 + "0-0.npz")).write_bytes(b"kept")
    with pytest.raises(ValueError, match="pass a folder of its own"):
        run(tmp_path)
    assert old.read_bytes() == b"kept"


def test_threads_share_a_folder(tmp_path):
    def double(_):
        return jaxtl.sweep(lambda a: 2 * a, {"a": np.arange(40)}, checkpoint=tmp_path)().value

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(double, range(8))), [2 * np.arange(40)] * 8)

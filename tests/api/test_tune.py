"""`kernelctl.tune` checks configs on the caller's tensors, against the caller's reference."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import small_transpose, to_device, to_host
from support.defined import define_norm, define_take_rows, define_times

import kernelctl
from kernelctl import InputError, KernelctlError, ops

X = np.random.default_rng(0).normal(size=1024).astype("f4")


def tune_times(kernel, x=X, reference=lambda x, alpha: alpha * x, **options):
    return kernelctl.tune(kernel, inputs={"x": x, "alpha": 2}, reference=reference, **options)


def test_a_kernel_tuned_on_torch_tensors_serves_other_shapes_and_compiles(device):
    import torch

    def reference(x, w):
        assert (x.device.type, x.dtype) == (device, torch.bfloat16)
        y = torch.nn.functional.rms_norm(x.float(), w.shape, w.float(), 1e-6).bfloat16()
        x.zero_()
        return y

    norm, x = define_norm(), torch.randn(64, 256, device=device).bfloat16()
    w, kept = torch.nn.Parameter(torch.ones_like(x[0])), x.clone()
    assert norm.explain(m=64, n=256)["source"] == "default"
    results = kernelctl.tune(norm, inputs={"x": x, "w": w}, reference=reference)
    assert results.failures == []
    assert torch.equal(x, kept)
    assert (norm.explain(m=64, n=256)["source"], norm.explain(m=64, n=256)["config"]) == ("exact", results.best)
    assert [path.name for path in Path().iterdir() if not path.name.startswith("kernelctl-")] == ["cache"]

    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(lambda x, w: norm(x=x, w=w), fullgraph=True, backend=backend)
    x, w = (torch.randn(shape, device=device).bfloat16() for shape in ((5, 1001), (1001,)))
    torch.testing.assert_close(compiled(x, w), reference(x.clone(), w), rtol=2e-2, atol=1e-3)


def test_indices_stay_valid_at_every_size(device):
    import torch

    def reference(table, ids):
        sizes.add(len(table))
        assert 0 <= int(ids.min()) <= int(ids.max()) < len(table)
        return table[ids]

    sizes, inputs = set(), {"table": torch.randn(500, 32), "ids": torch.randint(500, (64,))}
    inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
    assert kernelctl.tune(define_take_rows(), inputs=inputs, reference=reference).failures == []
    assert min(sizes) < 10 and max(sizes) > 1000


@pytest.mark.gpu
def test_cupy_arrays_go_to_the_reference_as_they_are_and_outlive_a_crash():
    cupy = pytest.importorskip("cupy")

    def reference(x, alpha):
        assert isinstance(x, cupy.ndarray)
        return alpha * x

    times, x = define_times(modes=[0, 2]), cupy.asarray(X)
    results = tune_times(times, x, reference)
    assert {(each["config"]["MODE"], each["cause"]) for each in results.failures} == {(2, "crash")}
    np.testing.assert_array_equal(times(x=x, alpha=3).get(), 3 * X)


def test_faulty_configs_lose_and_the_callers_context_lives_on(any_driver, deadline, capsys):
    times = define_times(modes=range(6), require="MODE == 0 or BLOCK == 64")
    x = to_device(X)
    results = tune_times(times, x, deadline=deadline)
    causes = {row["MODE"]: row["status"] for row in results.rows}
    assert causes == {0: "ok", 1: "wrong_value", 2: "crash", 3: "timeout", 4: "write_after", 5: "compile_error"}
    np.testing.assert_array_equal(to_host(times(x=x, alpha=3)), 3 * X)
    printed = capsys.readouterr().err
    assert len(results.failures) == 5
    assert all(each["command"] in printed for each in results.failures)


def test_a_kernel_that_is_wrong_at_ragged_sizes_serves_only_its_own(any_driver):
    """The second round has the first one's table beside it, which the new kernel does not read."""
    for _ in range(2):
        times = define_times(grid="max(n // BLOCK, 1)")
        assert {each["cause"] for each in tune_times(times).failures} == {"unwritten"}
        np.testing.assert_array_equal(to_host(times(x=to_device(X), alpha=3)), 3 * X)
        for n in (1000, 100):
            with pytest.raises(InputError, match="no config can run this"):
                times(x=to_device(X[:n]), alpha=3)
        times.save("kernels/times")


def test_a_reference_of_one_shape_vouches_for_no_other(fake):
    times = define_times()
    assert {each["cause"] for each in tune_times(times, reference=lambda: 2 * X).failures} == {"no_reference"}
    assert times.explain(n=1024)["source"] == "exact"
    with pytest.raises(InputError, match="no config can run this"):
        times.explain(n=1000)


def test_the_journal_holds_only_for_the_same_data_and_the_same_results(fake):
    def measured(**changes):
        return tune_times(define_times(), **changes).to_json()["rows"][0]["measured"]

    assert [measured(), measured(), measured(x=X + 1)] == [2, 0, 2]
    with pytest.raises(KernelctlError, match=r"(?s)no config works for times n=1024.*wrong_value.*kernelctl run"):
        measured(reference=lambda x: 3 * x)


def test_other_problems_get_derived_inputs_or_those_of_a_function(fake):
    times, asked = define_times(), []
    results = tune_times(times, problem={"n": [100, np.int64(2000)]})
    assert [row["n"] for row in results.rows if row["winner"]] == [100, 2000]
    with pytest.raises(InputError, match="2 winners"):
        _ = results.best
    # The reference and the scalar's value come from the earlier call and from `problem`.
    results = kernelctl.tune(
        times, {"n": "8..40", "alpha": 5}, inputs=lambda n: asked.append(n) or {"x": X[:1].repeat(n)}
    )
    assert results.failures == [] and {8, 40} <= set(asked)
    assert "no reference" not in str(results)
    assert "range" in times.explain(n=21)["reason"]


def test_a_folder_is_tuned_into_the_tables_and_kernels_already_loaded_follow(fake):
    folder = small_transpose()
    earlier, x = kernelctl.load(folder), X.reshape(32, 32)
    earlier(x=to_device(x))
    results = kernelctl.tune(folder, inputs={"x": x}, budget=3, devices=[0])
    assert len(results.rows) == 3
    assert list(Path("profiles/tables").glob("*/transpose.yaml"))
    for kernel in (results.kernel, earlier):
        assert kernel.explain(m=32, n=32)["source"] == "exact"
    earlier(x=to_device(x))
    assert fake.launches[-1].block[0] == results.best["TILE"]


@pytest.mark.filterwarnings("ignore:.*run `kernelctl tune` here")
def test_a_built_in_kernel_takes_tensors_and_a_reference_and_its_op_follows(request, monkeypatch):
    """The fake is not the shipped tables' model, whose largest sizes would be slow to verify."""
    monkeypatch.setenv("FAKE_GPU", '{"name": "Untuned GPU"}')
    fake = request.getfixturevalue("fake")
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=shape).astype("f4") for shape in ((8, 16), (24, 16)))
    ops.gemm(to_device(a, "bf16"), to_device(b, "bf16"))
    inputs = {"a": a, "b": b, "dtype": "bf16"}
    results = kernelctl.tune("gemm", inputs=inputs, reference=lambda a, b: a @ b.T, variants="simt", budget=1)
    assert results.rows[0]["status"] == "ok"
    ops.gemm(to_device(a, "bf16"), to_device(b, "bf16"))
    assert fake.launches[-1].name == "gemm_simt"


def test_results_show_as_text_as_html_and_as_a_frame_with_a_bar_in_a_notebook(fake, monkeypatch):
    drawn = []
    handle = SimpleNamespace(update=lambda bar: drawn.append(bar._repr_html_()))
    display = SimpleNamespace(display=lambda bar, display_id: handle)
    notebook = SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=None), display=display)
    with monkeypatch.context() as patched:
        patched.setitem(sys.modules, "IPython", notebook)
        results = tune_times(define_times(modes=[0, 1]))
    assert drawn[-1].startswith('<progress value="4" max="4"></progress>')
    title, headings, first, *_, last = str(results).splitlines()
    assert title.startswith("times n=1024 on h100") and headings.split()[:2] == ["config", "µs"]
    assert re.fullmatch(rf"MODE=0 BLOCK={results.best['BLOCK']} +[0-9.]+ +[0-9.]+x +winner", first)
    assert last.endswith("wrong_value")
    results._runs[0].results[0].reason = "<b>&"
    assert "&lt;b&gt;&amp;" in results._repr_html_() and results._repr_html_().count("<tr>") == 5
    frame = results.to_pandas()
    assert frame["status"].tolist() == ["ok", "ok", "wrong_value", "wrong_value"]
    assert frame.loc[frame["winner"], "BLOCK"].tolist() == [results.best["BLOCK"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": {"x": X.astype("f8")}}, "x must be f32, not f64"),
        ({"inputs": {"x": X[None]}}, r"x must have shape \[n\]"),
        ({"inputs": {"z": X}}, "unknown input 'z'"),
        ({"inputs": {"x": "text"}}, "expected a torch, CuPy or NumPy tensor"),
        ({"inputs": (X,)}, "inputs must be a dict"),
        ({"inputs": {"x": X, "alpha": "two"}}, "alpha must be a number"),
        ({"inputs": {"x": X}, "reference": X}, "must be a function"),
        ({"inputs": {"x": X}, "reference": lambda x: 1 / 0}, r"raised ZeroDivisionError: .*test_tune.py, line"),
        ({"inputs": {"x": X}, "reference": lambda x: x[1:]}, r"gives y the shape \[1023\], not \[1024\]"),
        ({"inputs": {"x": X * np.nan}, "reference": lambda x: x}, "gives only NaN"),
        ({}, "missing problem key 'n'"),
        ({"n": 8}, "sizes go in `problem`"),
        ({"problem": {"n": 8}, "budgte": 3}, "did you mean 'budget'"),
        ({"problem": {"n": 8}, "deadline": 0}, "seconds above 0"),
        ({"problem": {"n": 8}, "timing": "fast"}, "unknown value 'fast'"),
    ],
)
def test_bad_arguments_say_what_is_wrong(fake, arguments, message):
    with pytest.raises(InputError, match=message):
        kernelctl.tune(define_times(), **arguments)


def test_constant_inputs_get_a_warning():
    with pytest.warns(RuntimeWarning, match="every input is constant"):
        tune_times(define_times(), np.zeros(64, "f4"), timing="model", target="sm90")


def test_indices_are_not_made_up():
    with pytest.raises(InputError, match="ids is missing, and random integers may not be valid"):
        kernelctl.tune(define_take_rows(), {"m": 4}, inputs={"table": X.reshape(32, 32)})


def test_a_script_needs_no_main_guard(any_cli):
    Path("script.py").write_text(
        f"import sys; sys.path.append({str(Path(__file__).parents[1])!r})\n"
        "import kernelctl, support.defined\n"
        "print('started')\n"
        "print(kernelctl.tune(support.defined.define_times(), {'n': 100}, reference=lambda x, alpha: alpha * x))\n"
    )
    done = subprocess.run([sys.executable, "script.py"], env=any_cli.environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (done.stdout + done.stderr).count("started") == done.stdout.count("winner") == 1

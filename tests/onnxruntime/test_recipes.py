"""The recipes of docs/onnxruntime.md. `make test-onnxruntime` runs them, and sets ONNXRUNTIME_INCLUDE."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_support import LOWEST, Graph

import headwise
import headwise.onnxruntime

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/onnxruntime.md").read_text()
INCLUDE = f"-I{Path(os.environ['ONNXRUNTIME_INCLUDE']).resolve()}"
FEEDS = {"input_ids": np.int64([[1, 2, 0]]), "attention_mask": np.int64([[1, 1, 0]])}


def snippets(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGE, re.S | re.M)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny model, and what the page's command makes of it."""
    folder, g = tmp_path_factory.mktemp("model"), Graph()
    tokens, mask = (g.input(name, feed, ["batch", "length"]) for name, feed in FEEDS.items())
    x = g.unsqueeze(g.Gather(np.random.default_rng(0).standard_normal((3, 8), np.float32), tokens), 1)
    bias = g.Where(g.Cast(g.unsqueeze(mask, 1, 2), to=9), 0.0, LOWEST)
    weights = g.Softmax(g.Add(g.MatMul(x, g.Transpose(x, perm=[0, 1, 3, 2])), bias))
    onnx.save(g.model(g.Squeeze(g.MatMul(weights, x), [1])), folder / "model.onnx")
    subprocess.run(snippets("sh")[0], shell=True, cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("code", [code for code in snippets("python") if "feeds" in code])
def test_python(code, folder, monkeypatch):
    """test_libraries.py has the others."""
    monkeypatch.chdir(folder)
    names, before = {"feeds": FEEDS}, headwise.call_counts()["forward"]
    exec(code, names)
    assert headwise.call_counts()["forward"] == before + 1
    (stock,) = onnxruntime.InferenceSession("model.onnx").run(None, FEEDS)
    np.testing.assert_allclose(names["outputs"][0], stock * FEEDS["attention_mask"][..., None], atol=1e-5)


def test_c(folder):
    runtime = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*"))
    (folder / "libonnxruntime.so.1").symlink_to(runtime)
    command = [
        "cc",
        "-std=c99",
        "-Werror",
        INCLUDE,
        "-xc",
        "-",
        "-xnone",
        runtime,
        f"-Wl,-rpath,{folder}",
        "-o",
        "main",
    ]
    subprocess.run(command, input=snippets("c")[0], text=True, cwd=folder, check=True)
    subprocess.run(["./main", headwise.onnxruntime.library_path(), "fast.onnx"], cwd=folder, check=True)
    assert subprocess.run(["./main", "absent.so", "fast.onnx"], cwd=folder).returncode == 1


def test_the_declared_api_is_the_headers():
    source = ROOT / "tests/onnxruntime/check_api.cpp"
    subprocess.run(["c++", "-std=c++20", "-fsyntax-only", INCLUDE, f"-I{ROOT}/src", source], check=True)

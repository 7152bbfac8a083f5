"""The recipes of docs/onnxruntime.md. `make test-onnxruntime` runs them, and sets ONNXRUNTIME_INCLUDE."""

import functools
import json
import os
import re
import subprocess
from pathlib import Path

import fastembed
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_support import LOWEST, Graph
from tokenizers import Tokenizer, models, pre_tokenizers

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
    """A tiny embedding model with its tokenizer, and what the page's command makes of it."""
    folder, g = tmp_path_factory.mktemp("model"), Graph()
    tokens, mask = (g.input(name, feed, ["batch", "length"]) for name, feed in FEEDS.items())
    x = g.Gather(np.random.default_rng(0).standard_normal((3, 8), np.float32), tokens)
    bias = g.Where(g.Cast(g.unsqueeze(mask, 1), to=9), 0.0, LOWEST)
    onnx.save(
        g.model(g.MatMul(g.Softmax(g.Add(g.MatMul(x, g.Transpose(x, perm=[0, 2, 1])), bias)), x)), folder / "model.onnx"
    )
    tokenizer = Tokenizer(models.WordLevel({"[PAD]": 0, "?": 1, "long": 2}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    for name in ("config", "special_tokens_map"):
        (folder / f"{name}.json").write_text("{}")
    (folder / "tokenizer_config.json").write_text(json.dumps({"model_max_length": 512, "pad_token": "[PAD]"}))
    subprocess.run(snippets("sh")[0], shell=True, cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("code", snippets("python"))
def test_python(code, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(onnxruntime, "InferenceSession", stock := onnxruntime.InferenceSession)
    local = functools.partial(fastembed.TextEmbedding, cache_dir=str(folder), specific_model_path=str(folder))
    monkeypatch.setattr(fastembed, "TextEmbedding", local)
    names, before = {"feeds": FEEDS, "texts": ["a long text", "long"]}, headwise.call_counts()["forward"]
    exec(code, names)
    assert headwise.call_counts()["forward"] == before + 1
    onnxruntime.InferenceSession = stock
    if "fastembed" in code:
        np.testing.assert_allclose(names["vectors"], list(local(names["name"]).embed(names["texts"])), atol=1e-5)
    else:
        np.testing.assert_allclose(names["outputs"], stock("model.onnx").run(None, FEEDS), atol=1e-5)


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

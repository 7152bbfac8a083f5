"""python readme.py PREFIX: runs the README's "Get started" on the Headwise that is installed under PREFIX.

tools/test_packages.sh calls it outside the checkout, once it has done the examples' `pip install`.
"""

import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

import headwise

SECTION = (Path(__file__).parents[2] / "README.md").read_text().partition("\n## Get started\n")[2].partition("\n## ")[0]
PREFIX = Path(sys.argv[1]).resolve()


def snippets(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", SECTION, re.S | re.M)


def run(code):
    """Its variables, and its forward and backward passes on Headwise."""
    names, before = {}, headwise.call_counts()
    with warnings.catch_warnings(action="error"):
        exec(code, names)
    return names, [headwise.call_counts()[kind] - before[kind] for kind in ("forward", "backward")]


def check_ollama(command):
    """A stand-in shows that the installed library is loaded into the server. tests/llama runs the real Ollama."""
    server = Path("stand-in/ollama").resolve()
    server.parent.mkdir(exist_ok=True)
    server.write_text('#!/bin/sh\necho "$1"; grep libheadwise_preload /proc/$$/maps\n')
    server.chmod(0o755)
    environment = os.environ | {"PATH": f"{server.parent}:{os.environ['PATH']}"}
    printed = subprocess.check_output(command, shell=True, env=environment, text=True)
    assert printed.startswith("serve\n")
    assert str(PREFIX) in printed


def check_embedding(code):
    names, passes = run(code)
    stock, _ = run(code.replace("headwise.transformers.unpad", ""))
    assert isinstance(names["model"], SentenceTransformer)
    assert passes[0] >= 6
    assert headwise.status(names["model"]).unpadded
    assert not headwise.status(stock["model"]).served
    np.testing.assert_allclose(names["vectors"], stock["vectors"], atol=1e-5)


def check_pytorch(code):
    names, passes = run(code)
    assert passes == [1, 1]
    assert torch.isfinite(names["layer"].self_attn.in_proj_weight.grad).all()


assert Path(headwise.__file__).resolve().is_relative_to(PREFIX), headwise.__file__
(ollama,) = (line for line in "".join(snippets("sh")).splitlines() if not line.startswith("pip install "))
embedding, pytorch = snippets("python")
check_ollama(ollama)
check_embedding(embedding)
check_pytorch(pytorch)
print("The README's first examples ran on", Path(headwise.__file__).parent)

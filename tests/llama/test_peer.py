"""`headwise bench` with a ggml library as its peer."""

import json
import subprocess
import sys

from headwise._engine.blocks import KINDS


def test_any_ggml_library_is_a_peer_on_every_kind(ggml_path):
    script = """
from headwise._diagnostics.bench import quantized
from headwise.cli import main

quantized._MODELS, quantized._JOBS = {"Small": (4, 2, 64)}, {"prompt": (20, 96), "token": (1, 96)}
main()
"""
    words = [sys.executable, "-c", script, "bench", "ggml", "--ggml", ggml_path, "--rounds", "1", "--json"]
    report = json.loads(subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout)
    rows = report["tables"]["ggml"]["rows"]
    assert report["peers"]["ggml"] == str(ggml_path)
    assert [row["name"] for row in rows] == [
        *(f"Small, prompt, {kind}" for kind in ("float16", "q8_0", "q4_0")),
        *(f"Small, token, {kind}" for kind in ("float16", *KINDS)),
    ]
    for row in rows:
        assert 0 < row["errors"]["Headwise"] < 1e-3
        assert 0 < row["errors"]["ggml"] < 2e-2

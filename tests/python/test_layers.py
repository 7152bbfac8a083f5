"""The layer check must catch what it is there for."""

import re
import shutil
from pathlib import Path

import pytest
from check_layers import CPP_LAYERS, PYTHON_LAYERS, cpp_faults, python_faults

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("path", "line", "fault"),
    [
        ("src/engine/layer/linear.h", '#include "models/store/json.h"', "not below it"),
        ("src/engine/cpu/isa.h", '#include "../reference/reference.h"', "not below it"),
        ("src/models/language/graph.h", '#include "models/runtime/state.h"', "not below it"),
        ("src/engine/core/team.h", '#include "headwise/model.h"', "includes headwise/model.h"),
        ("src/engine/core/integer.h", '#include "engine/core/team.h"', "cycle"),
        ("include/headwise/tensor.h", "#include <immintrin.h>", "includes immintrin.h"),
        ("src/engine/other.h", "", "in no layer"),
        ("python/headwise/_engine/layer.py", "def f():\n    from ..torch import _ops", "not below it"),
        ("python/headwise/_lessons/__init__.py", "from .._diagnostics import demo", "not below it"),
        ("python/headwise/_io/files.py", "import headwise", "not below it"),
        ("python/headwise/_engine/scalars.py", "from .options import Options", "cycle"),
        ("python/headwise/_models/model.py", "import torch.nn", "imports torch"),
        ("python/headwise/torch/_sdpa.py", "torch._C._has_storage", "private name torch._C"),
        ("python/headwise/distributed/_ring.py", "from torch._guards import tracing", "private name torch._guards"),
        ("python/headwise/_other.py", "", "in no layer"),
    ],
)
def test_a_fault_is_found(path, line, fault, tmp_path):
    for folder in ("include", "src", "python"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    with (tmp_path / path).open("a") as file:
        file.write(f"{line}\n")
    faults = python_faults if path.endswith(".py") else cpp_faults
    assert any(fault in found for found in faults(tmp_path))


def test_the_docs_name_the_same_layers():
    text = (ROOT / "docs/architecture.md").read_text().partition("## Layers")[2].partition("\n## ")[0]
    rows = [re.findall(r"`([\w/]+?)(?:/|\.py)?`", row) for row in re.findall(r"^\| (`.*?) \|", text, re.M)]
    assert rows == [*PYTHON_LAYERS, *CPP_LAYERS]

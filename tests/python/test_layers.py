"""The layer check must catch what it is there for."""

import re
import shutil
from pathlib import Path

from check_layers import CPP_LAYERS, PYTHON_LAYERS, cpp_faults, python_faults

ROOT = Path(__file__).parents[2]


FAULTS = [
    ("src/engine/layer/linear.h", '#include "models/store/json.h"', "not below it"),
    ("src/engine/cpu/isa.h", '#include "../reference/reference.h"', "not below it"),
    ("src/models/language/graph.h", '#include "models/runtime/state.h"', "not below it"),
    ("src/engine/core/team.h", '#include "headwise/model.h"', "includes headwise/model.h"),
    ("include/headwise/tensor.h", "#include <immintrin.h>", "includes immintrin.h"),
    ("src/engine/other.h", "", "in no layer"),
    ("python/headwise/_engine/layer.py", "def f():\n    from ..torch import _ops", "not below it"),
    ("python/headwise/_lessons/__init__.py", "from .._diagnostics import demo", "not below it"),
    ("python/headwise/_io/files.py", "import headwise", "not below it"),
    ("python/headwise/_models/model.py", "import torch.nn", "imports torch"),
    ("python/headwise/torch/_sdpa.py", "torch._C._has_storage", "private name torch._C"),
    ("python/headwise/distributed/_ring.py", "from torch._guards import tracing", "private name torch._guards"),
    ("python/headwise/_other.py", "", "in no layer"),
]


def copy_with(lines, root):
    for folder in ("include", "src", "python"):
        shutil.copytree(ROOT / folder, root / folder, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for path, line, *_ in lines:
        with (root / path).open("a") as file:
            file.write(f"{line}\n")
    return root


def test_each_fault_is_found(tmp_path):
    found = [*python_faults(copy_with(FAULTS, tmp_path)), *cpp_faults(tmp_path)]
    for path, _, fault in FAULTS:
        assert any(text.startswith(path.removeprefix("python/headwise/")) and fault in text for text in found), path


def test_a_cycle_within_a_layer_is_found(tmp_path):
    lines = [("src/engine/core/integer.h", '#include "engine/core/team.h"')]
    copy_with([*lines, ("python/headwise/_engine/scalars.py", "from .options import Options")], tmp_path)
    for faults, name in ((cpp_faults, "integer.h"), (python_faults, "scalars.py")):
        (found,) = faults(tmp_path)
        assert "cycle" in found and name in found


def test_the_docs_name_the_same_layers():
    text = (ROOT / "docs/architecture.md").read_text().partition("## Layers")[2].partition("\n## ")[0]
    rows = [re.findall(r"`([\w/]+?)(?:/|\.py)?`", row) for row in re.findall(r"^\| (`.*?) \|", text, re.M)]
    assert rows == [*PYTHON_LAYERS, *CPP_LAYERS]

"""What this build is, and what it runs on."""

import platform
import re
from pathlib import Path
from typing import Any

from .. import _core
from .._engine import cuda


def _processor() -> str:
    details = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*:\s*(.+)", details.read_text()) if details.exists() else []
    return str(names[0]) if names else platform.processor() or platform.machine()


def describe_machine() -> dict[str, Any]:
    version, compiler, isa, available, bfloat16, float16, products = _core.build_info()
    return {
        "version": version,
        "compiler": compiler,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "processor": _processor(),
        "isa": isa,
        "available_isas": available,
        "products": {"bfloat16": bfloat16, "float16": float16},
        "available_products": products,
        "cuda": cuda.unsupported_reason(0) or "in use",
        "threads": _core.get_num_threads(),
    }

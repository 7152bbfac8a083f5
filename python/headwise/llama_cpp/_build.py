"""Compiles the ggml back end, once for each ggml and each Headwise."""

import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from .._engine.plugins import C_LIBRARY, FOLDER
from .._io.files import atomic_path
from .._io.log import log
from ._headers import Headers, cache_folder


def build_backend(headers: Headers) -> Path:
    if os.name == "nt":
        raise RuntimeError("the back end for llama.cpp does not build on Windows; use it under WSL")
    shared = FOLDER / "plugins" / "ggml"
    sources = sorted(path for folder in (shared, shared / "backend") for path in folder.iterdir() if path.is_file())
    first, *rest = (path for path in sources if path.suffix == ".cpp")
    library = C_LIBRARY.resolve()
    flags = [
        *("-std=c++20", "-O3", "-shared", "-fPIC", "-fvisibility=hidden"),
        f'-DHEADWISE_GGML_VERSION="{headers.version}"',
        f"-I{FOLDER / 'include'}",
        # As one unit, which takes half the time.
        *(word for path in rest for word in ("-include", str(path))),
        str(first),
        *(f"-L{C_LIBRARY.parent}", "-lheadwise_c", "-ldl", "-Xlinker", "-rpath", "-Xlinker", str(library.parent)),
    ]
    digest = hashlib.sha256(repr((headers, flags, [path.read_bytes() for path in sources])).encode()).hexdigest()
    backend = cache_folder() / f"ggml-{headers.version}-{digest[:16]}.so"
    if backend.is_file():
        return backend
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not compiler or shutil.which(compiler[0]) is None:
        raise RuntimeError(f"the ggml back end needs a C++20 compiler, and there is no {shlex.join(compiler)}; set CXX")
    log.info("compiling the back end for ggml %s", headers.version)
    with tempfile.TemporaryDirectory() as folder, atomic_path(backend) as temporary:
        for name, text in headers.texts.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        command = [*compiler, "-isystem", folder, *flags, "-o", str(temporary)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if result.returncode != 0:
            report = "\n".join(result.stderr.splitlines()[:20])
            raise RuntimeError(f"the back end does not compile against ggml {headers.version}:\n{report}")
    return backend

"""`make test-ggml` and `make test-llama` run these, and set LLAMA_SOURCE and LLAMA_BUILD."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest
from ggml import Ggml


@pytest.fixture(scope="session")
def source():
    return Path(os.environ["LLAMA_SOURCE"]).resolve()


@pytest.fixture(scope="session")
def build():
    return Path(os.environ["LLAMA_BUILD"]).resolve()


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """Back ends are built afresh, while pip and the model hub keep their own caches."""
    folder = tmp_path_factory.mktemp("cache, with spaces")
    usual = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(usual / "huggingface")))
        patch.setenv("PIP_CACHE_DIR", os.environ.get("PIP_CACHE_DIR", str(usual / "pip")))
        patch.setenv("XDG_CACHE_HOME", str(folder))
        yield folder


@pytest.fixture(scope="session")
def command():
    def run(*arguments, status=0, **environment):
        words = [sys.executable, "-m", "headwise", *map(str, arguments)]
        result = subprocess.run(words, capture_output=True, text=True, errors="replace", env=os.environ | environment)
        assert result.returncode == status, result.stderr[-3000:]
        return result

    return run


@pytest.fixture(scope="session")
def backend_path(command, source):
    return Path(command("llama", "build", "--source", source).stdout.strip())


@pytest.fixture(scope="session")
def ggml_path(build):
    return next(build.glob("**/libggml.so"))


@pytest.fixture(scope="session")
def preload_path(command):
    return Path(command("llama", "path").stdout.strip())


@pytest.fixture(scope="session")
def preloaded(preload_path):
    """Loaded before ggml and for all to see, as by LD_PRELOAD. It passes calls on until a test turns it on."""
    library = ctypes.CDLL(str(preload_path), ctypes.RTLD_GLOBAL)
    library.headwise_ggml_serve_new_contexts(False)
    return library


@pytest.fixture(scope="session")
def ggml(ggml_path, backend_path, preloaded):
    library = Ggml(ggml_path)
    assert library.load(backend_path)
    return library


@pytest.fixture(scope="session")
def converted(source):
    """Gives a model of the hub as a GGUF file in Q8_0."""
    from huggingface_hub import snapshot_download

    def convert(name, *flags):
        path = source.parent / f"{Path(name).name}{''.join(flags)}.gguf"
        if not path.exists():
            folder = snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns="*/*")
            draft, script = path.with_name("draft.gguf"), source / "convert_hf_to_gguf.py"
            subprocess.run(
                [sys.executable, script, folder, "--outtype", "q8_0", "--outfile", draft, *flags], check=True
            )
            draft.rename(path)
        return path

    return convert


@pytest.fixture(scope="session")
def model(converted):
    return converted("HuggingFaceTB/SmolLM2-135M-Instruct")

"""`headwise llama build`, and `run` with the back end that it builds."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LOAD = """
import ctypes, sys
ggml = ctypes.CDLL(sys.argv[1])
ggml.ggml_backend_load_all()
sys.exit(0 if ggml.ggml_backend_dev_by_name(b"Headwise") else 3)
"""


@pytest.fixture
def copied(source, tmp_path):
    tree = tmp_path / "a tree, $copied" / "ggml"
    shutil.copytree(source / "ggml/include", tree / "include")
    (tree / "src").mkdir()
    for name in ("CMakeLists.txt", "src/ggml-backend-impl.h"):
        shutil.copy(source / "ggml" / name, tree / name)
    return tree


def test_a_second_build_needs_no_compiler(command, backend_path, copied):
    assert command("llama", "build", "--source", copied, CXX="absent").stdout.strip() == str(backend_path)


@pytest.fixture
def run_without_the_library(backend_path):
    """`headwise llama run` as on a system that has no preloaded library."""
    script = "import headwise.cli, headwise.llama_cpp._preload as p; p.LIBRARY /= 'absent'; headwise.cli.main()"
    return lambda *words: subprocess.check_output([sys.executable, "-c", script, "llama", "run", *words], text=True)


def test_the_last_build_outlasts_its_tree(command, run_without_the_library, ggml_path, copied):
    command("llama", "build", "--source", copied)
    shutil.rmtree(copied)
    run_without_the_library("--", sys.executable, "-c", LOAD, ggml_path)


def test_run_builds_for_the_tree_that_the_program_came_from(
    run_without_the_library, backend_path, source, tmp_path, cache
):
    (cache / "headwise/llama/last.json").write_text("{damaged")
    (tmp_path / "bin").mkdir()
    shutil.copy(shutil.which("printenv"), tmp_path / "bin")
    (tmp_path / "CMakeCache.txt").write_text(f"ggml_SOURCE_DIR:STATIC={source}/ggml\n")
    assert run_without_the_library(tmp_path / "bin/printenv", "GGML_BACKEND_PATH").strip() == str(backend_path)


def test_run_reaches_a_program_that_never_loads_back_ends(command, source, ggml_path, tmp_path):
    """As llama-server, whose llama_backend_init loads none if the CPU's is linked in."""
    libraries = [f"-L{tmp_path}", f"-L{ggml_path.parent}", f"-Wl,-rpath,{tmp_path}:{ggml_path.parent}", "-lggml"]
    program = """
        void llama_backend_init(void), *ggml_backend_dev_by_name(const char*);
        int main(void) { llama_backend_init(); return !ggml_backend_dev_by_name("Headwise"); }"""
    for code, flags in (
        ('int puts(const char*); void llama_backend_init(void) { puts("its own"); }', "-shared -fPIC -o libllama.so"),
        (program, "-lllama -o server"),
    ):
        subprocess.run(["cc", "-xc", "-", *flags.split(), *libraries], input=code, text=True, cwd=tmp_path, check=True)
    assert command("llama", "run", "--source", source, tmp_path / "server").stdout == "its own\n"


@pytest.mark.parametrize(
    ("name", "pattern", "replacement"),
    [
        ("CMakeLists.txt", r"GGML_VERSION_MINOR \d+", "GGML_VERSION_MINOR 99"),
        ("include/ggml.h", r"GGML_OP_DUP,", r"\g<0> GGML_OP_NEWER,"),
        ("include/ggml.h", r"struct ggml_tensor \{", r"\g<0> void * newer;"),
        ("src/ggml-backend-impl.h", r"struct ggml_backend_i \{", r"\g<0> void * newer;"),
        ("src/ggml-backend-impl.h", r"struct ggml_backend_device_i \{", r"\g<0> void * newer;"),
    ],
)
def test_a_back_end_for_another_ggml_is_refused(command, ggml_path, copied, name, pattern, replacement):
    (copied / name).write_text(re.sub(pattern, replacement, (copied / name).read_text()))
    quick = {"CXX": "sh -c 'c++ \"$@\" -O0' sh"}
    result = command("llama", "run", "--source", copied, sys.executable, "-c", LOAD, ggml_path, status=3, **quick)
    assert "the back end is not in use" in result.stderr
    assert "Run `headwise llama build --source TREE`" in result.stderr


def test_each_error_names_its_cause(command, backend_path, source, copied, tmp_path):
    assert "has no ggml/src/ggml-backend-impl.h" in command("llama", "build", "--source", tmp_path, status=2).stderr
    assert "no program 'absent'" in command("llama", "run", "absent", status=2).stderr
    taken = command("llama", "run", "--source", source, "true", status=2, GGML_BACKEND_PATH="/other.so")
    assert "already names /other.so" in taken.stderr
    (copied / "include/ggml.h").write_text("#error broken\n#include <absent>\n")
    assert "set CXX" in command("llama", "build", "--source", copied, status=1, CXX="absent").stderr
    assert "#error broken" in command("llama", "build", "--source", copied, status=1).stderr
    (copied / "CMakeLists.txt").write_text("")
    assert "too old" in command("llama", "build", "--source", copied, status=2).stderr


def test_offline_the_error_names_the_flag(command, tmp_path):
    (tmp_path / "llama_cpp_python-0.0.1.dist-info").mkdir()
    (tmp_path / "llama_cpp_python-0.0.1.dist-info/METADATA").write_text("Name: llama-cpp-python\nVersion: 0.0.1\n")
    error = command("llama", "build", status=1, PYTHONPATH=str(tmp_path), PIP_NO_INDEX="1").stderr
    assert "llama-cpp-python==0.0.1" in error
    assert "--source" in error


def test_cmake_alone_builds_it(source, ggml_path):
    folder = ROOT / "build/plugin"
    flags = ["-DHEADWISE_ISAS=runnable", f"-DHEADWISE_GGML_SOURCE={source}", *os.environ.get("CMAKE_FLAGS", "").split()]
    subprocess.run(["cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *flags], check=True)
    subprocess.run(["cmake", "--build", folder, "--target", "headwise_ggml"], check=True)
    environment = os.environ | {"GGML_BACKEND_PATH": str(folder / "libheadwise_ggml.so")}
    subprocess.run([sys.executable, "-c", LOAD, ggml_path], env=environment, check=True)

"""The preloaded library where there is no ggml, or one that has changed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

IN_USE = "headwise: attention runs on Headwise"
PROGRAM = """
import ctypes, sys
for path in sys.argv[1:]:
    run = ctypes.CDLL(path).run_program
    run.restype = ctypes.c_double
    print(run(), run())
"""


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    def build(*flags):
        library = tmp_path_factory.mktemp("stand-in") / "libggml.so"
        source = Path(__file__).with_name("stand_in.cpp")
        subprocess.run(["c++", "-std=c++20", "-shared", "-fPIC", *flags, source, "-o", library], check=True)
        return library

    return build


def run(*libraries, **environment):
    words = [sys.executable, "-S", "-c", PROGRAM, *libraries]
    result = subprocess.run(words, capture_output=True, text=True, env=os.environ | environment, timeout=60, check=True)
    return [float(number) for number in result.stdout.split()], result.stderr


@pytest.mark.parametrize(
    ("flag", "reason"),
    [
        ("-DCHANGE=longer_tensor", "its tensors have another layout"),
        ("-DCHANGE=moved_settings", "its tensors have another layout"),
        ("-DCHANGE=six_arguments", "takes other arguments"),
        ("-DCHANGE=integer_first", "takes other arguments"),
        ("-DCHANGE=wider_threads", "takes other arguments"),
        ("-DCHANGE=other_grouping", "its results differ from Headwise's on a small case"),
        ("-DCHANGE=other_softcap", "settings on which its results differ"),
        ("-DCHANGE=other_blocks", "its types have changed"),
        ("-DCHANGE=new_input", "newer than Headwise"),
        ("-DCHANGE=new_setting", "newer than Headwise"),
        ("-DCHANGE=reused_setting", "newer than Headwise"),
        ("-Dggml_flash_attn_ext_add_sinks=absent", "from before August 2025"),
        ("-Dggml_new_graph=renamed", "it lacks functions"),
    ],
)
def test_a_changed_ggml_keeps_its_results_and_one_line_says_why(stand_in, preload_path, flag, reason):
    library = stand_in(flag)
    results, log = run(library, LD_PRELOAD=str(preload_path))
    assert results == run(library)[0]
    assert len(log.splitlines()) == 1
    assert reason in log


def test_each_ggml_in_a_process_is_judged_alone(stand_in, preload_path):
    libraries = stand_in("-DCHANGE=other_grouping"), stand_in()
    (results, log), (stock, _) = run(*libraries, LD_PRELOAD=str(preload_path)), run(*libraries)
    assert results == pytest.approx(stock, rel=1e-5)
    assert results[0] != pytest.approx(results[2], rel=1e-3)
    assert "results differ" in log
    assert IN_USE in log
    failing, log = run(libraries[1], LD_PRELOAD=str(preload_path), HEADWISE_ISA="unknown")
    assert failing == stock[2:]
    assert "HEADWISE_ISA" in log


def test_without_ggml_it_starts_nothing_and_brings_no_library(preload_path):
    def started(**environment):
        words = ["cat", "/proc/self/status", "/proc/self/maps"]
        result = subprocess.run(words, capture_output=True, text=True, env=os.environ | environment, check=True)
        assert "Threads:\t1\n" in result.stdout
        assert not result.stderr
        return {Path(word).name.partition(".")[0] for word in result.stdout.split() if ".so" in word}

    assert started(LD_PRELOAD=str(preload_path)) - started() - {"libm"} == {"libheadwise_preload"}
    symbols = subprocess.check_output(["nm", "--dynamic", "--defined-only", "-j", preload_path], text=True).split()
    assert [name for name in symbols if not name.startswith("headwise_ggml_")] == [
        "ggml_compute_forward_flash_attn_ext",
        "ggml_compute_forward_soft_max",
    ]


def test_run_needs_no_compiler_and_says_nothing_more_after_a_call(command, stand_in):
    log = command(
        "llama", "run", "--", sys.executable, "-c", PROGRAM, stand_in(), CXX="absent", PIP_NO_INDEX="1"
    ).stderr
    assert [line[: len(IN_USE)] for line in log.splitlines()] == [IN_USE]


def test_a_variable_in_place_of_the_program_is_explained(command):
    assert "set variables before" in command("llama", "run", "--", "OLLAMA_KV_CACHE_TYPE=q8_0", "true", status=2).stderr


def test_run_keeps_the_arguments_and_the_status_and_explains_a_program_without_a_call(command, preload_path):
    script = 'printf "%s|" "$LD_PRELOAD" "$@"; exit 7'
    result = command("llama", "run", "sh", "-c", script, "sh", "--source", "a b", "--", "-h", status=7)
    assert result.stdout == f"{preload_path}|--source|a b|--|-h|"
    assert "sh ended before any call of Headwise: it ran no model" in result.stderr
    assert "ended before any call" in command("llama", "run", "sh", "-c", "kill -9 $$", status=-9).stderr


@pytest.mark.parametrize(
    ("holds", "arguments", "environment", "expected", "message"),
    [
        ("OLLAMA_HOST FLASH_ATTN_EXT", "serve", {}, "serve|1|", "ended before"),
        ("OLLAMA_HOST", "serve", {"OLLAMA_FLASH_ATTENTION": "0"}, "serve|0|", "off, by OLLAMA_FLASH_ATTENTION"),
        ("LLAMA_ARG_FLASH_ATTN", "-m x", {}, "-m x|1|1", "adding LLAMA_ARG_FLASH_ATTN=1"),
        ("LLAMA_ARG_FLASH_ATTN on|off|auto", "-m x", {}, "-m x|1|", "ended before"),
        ("LLAMA_ARG_FLASH_ATTN on|off|auto", "-fa off", {}, "-fa off|1|", "idle: fused attention is off, by -fa off"),
        ("--flash-attn <0|1>", "-p 8", {}, "-p 8 -fa 1|1|", "adding -fa 1"),
        ("--flash-attn <0|1>", "-fa 0,1", {}, "-fa 0,1|1|", "ended before"),
        ("libwhisper --flash-attn", "a.wav", {}, "a.wav -fa|1|", "adding -fa"),
        ("libwhisper --flash-attn -nfa", "a.wav -nfa", {}, "a.wav -nfa|1|", "off, by -nfa"),
        ("--diffusion-fa", "-p cat", {}, "-p cat --diffusion-fa|1|", "adding --diffusion-fa"),
        ("--diffusion-fa FLASH_ATTN_EXT", "-p cat", {}, "-p cat||", "linked statically"),
    ],
)
def test_run_turns_fused_attention_on_unless_the_user_chose(
    command, tmp_path, holds, arguments, environment, expected, message
):
    """Each program is the shell, with the texts by which a host is known appended to its file."""
    program = tmp_path / "program"
    program.write_bytes(Path("/bin/sh").read_bytes() + holds.encode())
    program.chmod(0o755)
    wrapper = ["nice", "-n", "1"] if "whisper" in holds else []
    script = 'printf %s "$*|$OLLAMA_FLASH_ATTENTION|$LLAMA_ARG_FLASH_ATTN"'
    result = command("llama", "run", "--", *wrapper, program, "-c", script, "sh", *arguments.split(), **environment)
    assert result.stdout == expected
    assert message in result.stderr

"""conda-forge's programs on real models. `make test-ggml` runs the first case, and `make test-llama` all."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from ggml_hosts import whisper
from ggml_hosts.servers import THROUGH_HEADWISE, llama_server, ollama

IN_USE = "headwise: attention runs on Headwise"
COUNTING = "".join(f"{number}, " for number in range(1, 60)) + "60,"


@pytest.fixture(scope="session")
def programs():
    return Path(os.environ["GGML_PROGRAMS"]).resolve()


def both_ways(*command, flags=()):
    """With Headwise, and then stock with `flags`."""
    results = [
        subprocess.run(words, capture_output=True, text=True, errors="replace", check=True)
        for words in ([*THROUGH_HEADWISE, *command], [*command, *flags])
    ]
    assert results[0].stderr.count(IN_USE) == 1
    assert "ggml keeps" not in results[0].stderr
    return results


@pytest.mark.parametrize(
    ("version", "cache"),
    [("0.24.0", "q8_0"), *(pytest.param(x, "f16", marks=pytest.mark.pretrained) for x in ("0.24.0", "0.12.3"))],
)
def test_ollama_answers_parallel_and_cancelled_requests(programs, model, tmp_path, version, cache):
    program, log = programs / f"ollama-{version}/bin/ollama", tmp_path / "log"
    with ollama(THROUGH_HEADWISE, program, model, log, OLLAMA_NUM_PARALLEL="3", OLLAMA_KV_CACHE_TYPE=cache) as server:

        def request(prompt, tokens, stream=False):
            options = {"temperature": 0, "num_predict": tokens, "repeat_penalty": 1, "num_ctx": 1024, "num_thread": 2}
            return {"model": "model", "prompt": prompt, "raw": True, "stream": stream, "options": options}

        with server.open("api/generate", request(COUNTING, 500, stream=True)) as cancelled:
            assert not json.loads(cancelled.readline())["done"]
        prompts = [COUNTING, "The capital of France is", "Monday, Tuesday, Wednesday,"]
        with ThreadPoolExecutor(3) as pool:
            replies = list(pool.map(lambda prompt: server.ask("api/generate", request(prompt, 4)), prompts))
    assert [reply["response"].split()[0].rstrip(".,") for reply in replies] == ["61", "Paris", "Thursday"]
    assert IN_USE in log.read_text()


@pytest.mark.pretrained
@pytest.mark.parametrize(("version", "flags"), [("6191", ["-fa"]), ("8646", [])])
def test_perplexity_in_older_llama_cpp(programs, source, model, version, flags):
    program = programs / f"llama.cpp-{version}/bin/llama-perplexity"
    results = both_ways(program, "-m", model, "-f", source / "docs/build.md", "-c", "512", "--chunks", "3", flags=flags)
    ours, stock = (float(re.search(r"PPL = ([\d.]+)", x.stdout + x.stderr)[1]) for x in results)
    print(version, ours, stock)
    assert ours == pytest.approx(stock, rel=0.005)


@pytest.mark.pretrained
def test_a_llama_cpp_that_is_too_old_keeps_its_own(programs, command, model):
    program = programs / "llama.cpp-5649/bin/llama-bench"
    log = command("llama", "run", program, "-m", model, "-p", "8", "-n", "2", "-r", "1").stderr
    assert [line for line in log.splitlines() if line.startswith("headwise:")] == [
        "headwise: adding -fa 1, which turns fused attention on",
        "headwise: this ggml keeps its own attention, since it is from before August 2025",
    ]


@pytest.mark.pretrained
@pytest.mark.parametrize("threads", ["1", "7"])
def test_speculative_decoding_in_a_server(programs, model, tmp_path, threads):
    command = [programs / "llama.cpp-8646/bin/llama-server", "-m", model, "-md", model, "-c", "1024", "-t", threads]
    answers = []
    for prefix in ((), THROUGH_HEADWISE):
        with llama_server([*prefix, *command], tmp_path / "log") as server:
            reply = server.ask("completion", {"prompt": COUNTING, "n_predict": 16, "temperature": 0})
        answers.append((reply["content"], reply["tokens_predicted"], reply["timings"]["draft_n_accepted"]))
    assert answers[0] == answers[1]
    assert answers[1][2] > 10
    assert IN_USE in (tmp_path / "log").read_text()


@pytest.mark.pretrained
def test_whisper_gives_the_same_transcript(programs, source, tmp_path):
    whisper.write_model(tmp_path / "model.bin")
    program, speech = programs / "whisper.cpp-1.8.3/bin/whisper-cli", source / "tools/mtmd/test-2.mp3"
    ours, stock = both_ways(program, "-m", tmp_path / "model.bin", "-t", "2", "-nt", speech)
    print(ours.stdout)
    assert "moon" in ours.stdout.lower()
    assert ours.stdout == stock.stdout


@pytest.mark.pretrained
def test_preloaded_by_hand_it_says_when_fused_attention_is_off(programs, preload_path, model):
    words = [programs / "llama.cpp-6191/bin/llama-bench", "-m", model, "-p", "0", "-n", "2", "-r", "1", "-t", "1"]
    environment = os.environ | {"LD_PRELOAD": str(preload_path)}
    log = subprocess.run(words, capture_output=True, text=True, env=environment, check=True).stderr
    assert log.count("headwise: idle: fused attention is off") == 1


@pytest.mark.pretrained
@pytest.mark.parametrize("host", ["llama-server", "llama-cpp-python"])
def test_compare(host, programs, model, tmp_path):
    (texts := tmp_path / "texts.txt").write_text(COUNTING)
    path = programs / "llama.cpp-8646/bin" if host == "llama-server" else tmp_path
    command = [sys.executable, "-m", "headwise", "compare", model, "--texts", texts, "--rounds", "1"]
    result = subprocess.run(command, env=os.environ | {"PATH": str(path)}, capture_output=True, text=True, check=True)
    assert all(part in result.stdout for part in (f"{host} writes", "peak memory", "Nothing stayed with the host"))

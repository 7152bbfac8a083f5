"""llama.cpp's own programs on a real model, with Headwise and without. `make test-llama` runs these."""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from ggml_hosts.servers import THROUGH_HEADWISE, llama_server

pytestmark = pytest.mark.pretrained
ROOT = Path(__file__).parents[2]
IN_USE = "headwise: attention runs on Headwise"
TEXT = (ROOT / "LICENSE").read_text() + (ROOT / "docs/kernels.md").read_text()


@pytest.mark.parametrize("device", ["CPU", "Headwise"])
def test_ggmls_own_cases(command, build, source, device):
    """The preloaded library stands in the CPU's back end, and is compared with that one's reference mode."""
    route = [] if device == "CPU" else ["--source", source]
    result = command("llama", "run", *route, build / "bin/test-backend-ops", "-b", device, "-o", "FLASH_ATTN_EXT")
    assert IN_USE in result.stderr
    printed = result.stdout
    passed, run = re.search(r"(\d+)/(\d+) tests passed", printed).groups()
    assert int(passed) == int(run) > 1000


@pytest.mark.parametrize("cache", ["f32", "f16", "bf16", "q8_0", "q4_0"])
def test_perplexity(build, source, model, cache):
    settings = ["-m", model, "-f", source / "docs/build.md", *f"-c 512 --chunks 16 -ctk {cache} -ctv {cache}".split()]
    found = []
    for prefix in (THROUGH_HEADWISE, []):
        result = subprocess.run(
            [*prefix, build / "bin/llama-perplexity", *settings], capture_output=True, text=True, check=True
        )
        assert (IN_USE in result.stderr) == bool(prefix)
        found.append(float(re.search(r"PPL = ([\d.]+)", result.stdout + result.stderr)[1]))
    print(cache, found)
    assert found[0] == pytest.approx(found[1], rel=0.005)


def chats(ask):
    def chat(question):
        messages = [{"role": "system", "content": TEXT[:1200]}, {"role": "user", "content": question}]
        return ask(
            "v1/chat/completions",
            {"messages": messages, "temperature": 0, "max_tokens": 12, "logprobs": True, "top_logprobs": 20},
        )

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(chat, ["Hello.", "Good morning.", "Hi!", "Are you there?"]))
        return list(
            pool.map(chat, [f"What is the capital of {land}?" for land in ("France", "Japan", "Italy", "Egypt")])
        )


@pytest.mark.parametrize("settings", ["-np 4 --kv-unified", "-np 4 --no-kv-unified -ctk q8_0 -ctv q8_0"])
def test_the_server_answers_four_chats_at_once(build, model, settings, tmp_path):
    command = [build / "bin/llama-server", "-m", model, "-c", "4096", "-lv", "4", *settings.split()]
    with llama_server([*THROUGH_HEADWISE, *command], tmp_path / "ours") as server:
        ours = chats(server.ask)
    with llama_server(command, tmp_path / "stock") as server:
        stock = chats(server.ask)
    log = (tmp_path / "ours").read_text()
    assert log.count(IN_USE) == 1
    assert "set to disabled" not in log
    differences = []
    for answers in zip(ours, stock, strict=True):
        assert answers[0]["timings"]["cache_n"] > 200
        for tokens in zip(*(answer["choices"][0]["logprobs"]["content"] for answer in answers), strict=False):
            first, second = ({top["id"]: np.exp(top["logprob"]) for top in token["top_logprobs"]} for token in tokens)
            differences.append(max(abs(first.get(word, 0) - second.get(word, 0)) for word in first | second))
            if tokens[0]["id"] != tokens[1]["id"]:
                break
    print(settings, len(differences), np.mean(differences), max(differences))
    # Activations are rounded to 8 bits, so stock's own probabilities move by as much with how the chats are batched.
    assert len(differences) >= 20
    assert np.mean(differences) < 0.03


def test_it_says_when_fused_attention_is_off(command, build, model):
    log = command(
        "llama", "run", build / "bin/llama-bench", "-m", model, "-p", "0", "-n", "4", "-r", "1", "-fa", "0"
    ).stderr
    assert "headwise: idle: fused attention is off" in log
    assert IN_USE not in log


def test_the_commands_of_the_docs(build, model, source, tmp_path):
    """Those for llama.cpp, which the Makefile has built."""
    (tmp_path / "model.gguf").symlink_to(model)
    (tmp_path / "llama.cpp").symlink_to(source)
    environment = os.environ | {"PATH": f"{build / 'bin'}:{os.environ['PATH']}"}
    lines = re.findall(
        r"^headwise .*(?:llama-server|llama build|bench llama).*", (ROOT / "docs/llama.md").read_text(), re.M
    )
    assert len(lines) >= 3
    for line in lines:
        shorter = re.sub(r"\S*llama-server .*", "llama-server --version", line)
        shorter = shorter.replace("bench llama", "bench llama --depth 8 --rounds 1")
        subprocess.run(["bash", "-ec", shorter], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "llama.png").stat().st_size > 0

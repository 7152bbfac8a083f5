"""llama.cpp's own programs on a real model, with the back end and without. `make test-llama` runs these."""

import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.pretrained
ROOT = Path(__file__).parents[2]
IN_USE = "headwise: attention runs on Headwise"
THROUGH_HEADWISE = [sys.executable, "-m", "headwise", "llama", "run", "--"]
TEXT = (ROOT / "LICENSE").read_text() + (ROOT / "docs/kernels.md").read_text()


def test_ggmls_own_cases(command, build):
    printed = command("llama", "run", build / "bin/test-backend-ops", "-b", "Headwise", "-o", "FLASH_ATTN_EXT").stdout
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


@contextmanager
def server(command, log):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, body=None):
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", data, {"Content-Type": "application/json"})
        with opener.open(request, timeout=300) as reply:
            return json.load(reply)

    with (
        log.open("w") as file,
        subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stdout=file, stderr=file) as process,
    ):
        try:
            while True:
                assert process.poll() is None, log.read_text()
                with suppress(OSError):
                    ask("health")
                    break
                time.sleep(0.2)
            yield ask
        finally:
            process.terminate()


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
    with server([*THROUGH_HEADWISE, *command], tmp_path / "ours") as ask:
        ours = chats(ask)
    with server(command, tmp_path / "stock") as ask:
        stock = chats(ask)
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
    """The first block builds llama.cpp, as the Makefile has."""
    (tmp_path / "model.gguf").symlink_to(model)
    (tmp_path / "llama.cpp").symlink_to(source)
    environment = os.environ | {"PATH": f"{build / 'bin'}:{os.environ['PATH']}"}
    for block in re.findall(r"^```sh\n(.*?)^```$", (ROOT / "docs/llama.md").read_text(), re.S | re.M)[1:]:
        shorter = re.sub(r"(\S*llama-server) .*", "llama-server --version", block).replace(
            "bench llama", "bench llama --depth 8 --rounds 1"
        )
        subprocess.run(["bash", "-ec", shorter], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "llama.png").stat().st_size > 0

"""Times whole jobs in programs that use ggml, and prints a line of JSON for each. `make bench-llama` runs it."""

import argparse
import itertools
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import headwise
from headwise._diagnostics.bench.timing import median_of_turns
from headwise._diagnostics.bench.workload import OURS, compared

from .servers import THROUGH_HEADWISE, Server, ollama

_NEW_TOKENS = 64
#: About 5,800 tokens. A list keeps the model writing.
_LOG = [f"Line {number} of the log says that all is well.\n" for number in range(100, 487)]


def _generate(server: Server, prompt: str, new_tokens: int = _NEW_TOKENS, raw: bool = True) -> Any:
    options = {"num_ctx": 8192, "num_predict": new_tokens, "temperature": 0, "num_thread": headwise.get_num_threads()}
    request = {"model": "model", "prompt": prompt, "raw": raw, "stream": False, "options": options, "keep_alive": -1}
    return server.ask("api/generate", request)


def _chat_seconds(server: Server, numbers: Iterator[int]) -> float:
    """The number keeps the question out of Ollama's cache. An answer that ends early is scaled to the full length."""
    reply = _generate(server, f"Question {next(numbers)}: explain step by step how to bake bread at home.", raw=False)
    return float(reply["prompt_eval_duration"] + reply["eval_duration"] * _NEW_TOKENS / reply["eval_count"]) / 1e9


def _token_seconds(server: Server) -> float:
    reply = _generate(server, "".join(_LOG))
    return float(reply["eval_duration"] / reply["eval_count"]) / 1e9


def _ollama_jobs(servers: dict[str, Server]) -> Iterator[tuple[str, dict[str, float]]]:
    chats = {name: partial(_chat_seconds, server, itertools.count()) for name, server in servers.items()}
    yield f"SmolLM2 answers a short question in {_NEW_TOKENS} tokens", median_of_turns(chats, 45, budget=90)
    # Ollama keeps what it has read, so the contenders can take three turns within one reading of the prompt.
    seconds = dict.fromkeys(servers, 0.0)
    for third, (name, server) in itertools.product((1, 2, 3), servers.items()):
        print(f"timing Ollama, {name}: part {third} of 3 of the long prompt", file=sys.stderr)
        reply = _generate(server, "".join(_LOG[: len(_LOG) * third // 3]), new_tokens=1)
        seconds[name] += reply["prompt_eval_duration"] / 1e9
    yield f"SmolLM2 reads {reply['prompt_eval_count']:,} tokens", seconds
    tokens = {name: partial(_token_seconds, server) for name, server in servers.items()}
    yield f"SmolLM2 writes, {reply['prompt_eval_count']:,} deep", median_of_turns(tokens, 5)


def _ollama_rows(folder: Path, program: Path, model: Path) -> Iterator[dict[str, Any]]:
    contenders = [(OURS, THROUGH_HEADWISE, "1"), ("-fa on", (), "1"), ("-fa off", (), "0")]
    for cache, count in (("f16", 3), ("q8_0", 2)):  # Quantized values need fused attention.
        with ExitStack() as stack:
            servers = {}
            for name, prefix, fused in contenders[:count]:
                (folder / name).mkdir(exist_ok=True)
                settings = {"OLLAMA_FLASH_ATTENTION": fused, "OLLAMA_KV_CACHE_TYPE": cache}
                servers[name] = stack.enter_context(ollama(prefix, program, model, folder / name / "log", **settings))
                _generate(servers[name], "Hello", new_tokens=1)
            if "attention runs on Headwise" not in (folder / OURS / "log").read_text():
                raise RuntimeError("Ollama's attention does not reach Headwise")
            for job, seconds in _ollama_jobs(servers):
                yield {"name": job, "shape": f"{cache} cache", "seconds": seconds}


def _encoder_seconds(command: Sequence[Any]) -> float:
    log = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stderr
    return float(re.findall(r"encode time = .*\( *([\d.]+) ms per run", log)[0]) / 1e3


def _whisper_rows(folder: Path, program: Path, speech: Path) -> Iterator[dict[str, Any]]:
    from . import whisper

    whisper.write_model(folder / "whisper.bin")
    command = [program, "-m", folder / "whisper.bin", "-t", str(headwise.get_num_threads()), "-d", "1000", speech]
    commands = {OURS: [*THROUGH_HEADWISE, *command], "-fa on": command, "-fa off": [*command, "-nfa"]}
    seconds = median_of_turns({name: partial(_encoder_seconds, x) for name, x in commands.items()}, 15, budget=60)
    yield {"name": "whisper-tiny's encoder", "shape": "1,500 frames", "seconds": seconds}


def _rows(table: str, folder: Path, paths: argparse.Namespace) -> Iterator[dict[str, Any]]:
    if table == "ollama":
        yield from _ollama_rows(folder, paths.ollama, paths.model)
    elif table == "whisper":
        yield from _whisper_rows(folder, paths.whisper, paths.source / "tools/mtmd/test-2.mp3")
    else:
        from . import in_process

        if table == "decoders":
            for name in ("Qwen2.5-0.5B", "Llama-3.1-8B"):
                yield from in_process.decoder_rows(folder, name, {128: (1, 512), 8192: (1, 512), 32768: (1,)})
        elif table == "vision":
            yield from in_process.vision_rows(folder, paths.model, {64: 2, 128: 1})
        elif table == "routes":
            yield from in_process.decoder_rows(folder, "Qwen2.5-0.5B", {128: (1, 512), 8192: (1, 512)}, paths.source)
        else:
            for name in ("Llama-3.2-1B", "Llama-3.1-8B", "Qwen3-30B-A3B"):
                yield from in_process.decoder_rows(folder, name, dict.fromkeys((2048, 8192, 32768), (1, 2, 8, 32, 512)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=("ollama", "decoders", "whisper", "vision", "routes", "shapes"))
    parser.add_argument("--ollama", type=Path, required=True, help="The program.")
    parser.add_argument("--model", type=Path, required=True, help="SmolLM2-135M as a GGUF file.")
    parser.add_argument("--source", type=Path, help="The llama.cpp of the installed llama-cpp-python.")
    parser.add_argument("--whisper", type=Path, help="A whisper-cli that was built for this processor.")
    paths = parser.parse_args()
    for table in paths.tables:
        with tempfile.TemporaryDirectory() as folder:
            for job in _rows(table, Path(folder), paths):
                row = compared(**job, asides=job["seconds"].keys() & {"back end"})
                print(f"timed {row['name']}, {row['shape']}", file=sys.stderr)
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()

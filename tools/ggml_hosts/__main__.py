"""Prints a line of JSON for each figure of docs/llama.md. `make bench-llama` runs it."""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import headwise

from . import whisper
from .servers import THROUGH_HEADWISE, ollama


def _ollama_rows(folder: Path, program: Path, model: Path) -> Iterator[dict[str, Any]]:
    options = {"num_ctx": 8192, "num_predict": 64, "temperature": 0, "num_thread": headwise.get_num_threads()}
    # About 5,800 tokens. A list keeps the model writing.
    prompt = "".join(f"Line {number} of the log says that all is well.\n" for number in range(100, 487))
    for cache in ("f16", "q8_0"):
        replies: dict[str, list[Any]] = {}
        contenders = {"Headwise": (THROUGH_HEADWISE, "1"), "-fa on": ((), "1"), "-fa off": ((), "0")}
        for name, (prefix, fused) in list(contenders.items())[: 3 if cache == "f16" else 2] * 3:
            settings = {"OLLAMA_FLASH_ATTENTION": fused, "OLLAMA_KV_CACHE_TYPE": cache}
            with ollama(prefix, program, model, folder / "log", **settings) as server:
                for text in ("Hello", prompt):
                    request = {"model": "model", "prompt": text, "raw": True, "stream": False, "options": options}
                    reply = server.ask("api/generate", request)
            replies.setdefault(name, []).append(reply)
        for job, field in (("prompt", "prompt_eval"), ("generation", "eval")):
            seconds = {
                name: statistics.median(x[f"{field}_duration"] / x[f"{field}_count"] / 1e9 for x in turns)
                for name, turns in replies.items()
            }
            depth = replies["Headwise"][0]["prompt_eval_count"]
            yield {"job": f"Ollama, {job}", "cache": cache, "depth": depth, "seconds": seconds}


def _whisper_rows(folder: Path, program: Path, speech: Path) -> Iterator[dict[str, Any]]:
    whisper.write_model(folder / "whisper.bin")
    command = [program, "-m", folder / "whisper.bin", "-t", str(headwise.get_num_threads()), "-d", "1000", speech]
    commands = {"Headwise": [*THROUGH_HEADWISE, *command], "-fa on": command, "-fa off": [*command, "-nfa"]}
    samples: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(15):
        for name, words in commands.items():
            log = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=True).stderr
            samples[name].append(float(re.findall(r"encode time = .*\( *([\d.]+) ms per run", log)[0]) / 1e3)
    yield {"job": "whisper-tiny's encoder", "seconds": {name: statistics.median(x) for name, x in samples.items()}}


def _rows(table: str, folder: Path, paths: argparse.Namespace) -> Iterator[dict[str, Any]]:
    if table == "ollama":
        yield from _ollama_rows(folder, paths.programs / "ollama-0.24.0/bin/ollama", paths.model)
    elif table == "whisper":
        yield from _whisper_rows(folder, paths.whisper, paths.source / "tools/mtmd/test-2.mp3")
    else:
        from . import in_process

        if table == "vision":
            yield from in_process.vision_rows(folder, paths.model, {64: 2, 128: 1})
        elif table == "routes":
            yield from in_process.decoder_rows(folder, "Qwen2.5-0.5B", (128, 8192), (1, 512), paths.source)
        else:
            for name in ("Llama-3.2-1B", "Llama-3.1-8B", "Qwen3-30B-A3B"):
                yield from in_process.decoder_rows(folder, name, (2048, 8192, 32768), (1, 2, 8, 32, 512), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=("ollama", "whisper", "vision", "routes", "shapes"))
    parser.add_argument("--programs", type=Path, required=True, help="The folder of conda-forge's programs.")
    parser.add_argument("--model", type=Path, required=True, help="SmolLM2-135M as a GGUF file.")
    parser.add_argument("--source", type=Path, required=True, help="The llama.cpp of the installed llama-cpp-python.")
    parser.add_argument("--whisper", type=Path, help="A whisper-cli that was built for this processor.")
    paths = parser.parse_args()
    for table in paths.tables:
        with tempfile.TemporaryDirectory() as folder:
            for row in _rows(table, Path(folder), paths):
                fastest = min(time for name, time in row["seconds"].items() if name.startswith("-fa"))
                print(json.dumps(row | {"ratio": round(fastest / row["seconds"]["Headwise"], 2)}), flush=True)


main()

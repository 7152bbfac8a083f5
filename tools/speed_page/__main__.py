"""Measures the tables that docs/speed.json lacks, or those that are named. The pages are written after each."""

import argparse
import json
import subprocess
import sys
import time
from datetime import date
from typing import Any

from headwise._diagnostics.machine import describe_machine
from headwise._io.files import write_text

from .pages import DATA, write_pages

#: The most important come first, since a run may be cut short.
TABLES = (
    *("ollama", "decoders", "models", "onnx", "model", "prefill", "training", "dropout", "decode", "tiny", "ggml"),
    *("bfloat16", "float16", "hard", "cache", "pruning", "models-memory", "memory", "scaling", "awkward", "window"),
    *("layer", "epoch", "onnx-long", "packed", "bfloat16-training", "stats", "distributed"),
)
_ROUNDS = 5
_UNUSED = ("difference", "depth")


def _compact(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _compact(x) for key, x in value.items() if x not in (None, {}) and key not in _UNUSED}
    return float(f"{value:.4g}") if isinstance(value, float) else value


def _output(*command: Any) -> str:
    return subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True).stdout


def _measure(table: str, options: argparse.Namespace, run: dict[str, Any]) -> list[Any]:
    """In a process of its own, since one process can hold only one ggml."""
    if table in ("ollama", "decoders"):
        lines = _output(sys.executable, "-m", "ggml_hosts", table, "--ollama", options.ollama, "--model", options.model)
        return [json.loads(line) for line in lines.splitlines()]
    peer = ["--ggml", options.ggml] if table == "ggml" and options.ggml else []
    report = json.loads(_output(sys.executable, "-m", "headwise", "bench", table, *peer, "--rounds", _ROUNDS, "--json"))
    if table == "ggml":
        run["ggml"] = options.ggml_name if peer else "the ggml of llama-cpp-python"
    else:
        run["peers"] = report["peers"]
    run.setdefault("limits", _compact({x: report["machine"][x] for x in ("fma_gflops", "read_gb_per_second")}))
    return list(report["tables"][table]["rows"])


def _save(run: dict[str, Any], tables: dict[str, list[Any]]) -> None:
    """With a row on each line."""
    parts = (
        f'"{name}": [\n' + ",\n".join(json.dumps(_compact(row), ensure_ascii=False) for row in tables[name]) + "\n]"
        for name in TABLES
        if name in tables
    )
    write_text(DATA, f'{{"run": {json.dumps(run)},\n"tables": {{\n' + ",\n".join(parts) + "\n}}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"Any of {', '.join(TABLES)}; or none, to write the pages only.")
    parser.add_argument("--ollama", help="The program.")
    parser.add_argument("--model", help="SmolLM2-135M as a GGUF file.")
    parser.add_argument("--ggml", help="A libggml.so, as the peer on quantized caches.")
    parser.add_argument("--ggml-name", help="What the page calls that library, with its version.")
    parser.add_argument("--hardware", help="What the page calls this machine, if not by its processor's name.")
    options = parser.parse_args()
    if options.tables == ["none"]:
        write_pages()
        return
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"there is no table {unknown.pop()}; expected any of {', '.join(TABLES)}")
    if options.ggml and not options.ggml_name:
        parser.error("the page needs a name for the ggml library; set GGML_NAME")

    machine = {key: x for key, x in describe_machine().items() if key in ("processor", "isa", "products", "threads")}
    new = {"machine": machine, "hardware": "{threads} threads of {processor}".format(**machine), "commits": []}
    saved: dict[str, Any] = json.loads(DATA.read_bytes()) if DATA.exists() else {"run": new, "tables": {}}
    run, tables = saved["run"], saved["tables"]
    if run["machine"] != machine:
        parser.error(f"{DATA} is from another machine; delete it to start a new run")
    commit = _output("git", "rev-parse", "--short", "HEAD").strip()
    run["commits"] = list(dict.fromkeys([*run["commits"], commit]))
    run |= {"date": str(date.today()), "hardware": options.hardware or run["hardware"]}
    chosen, start = options.tables or [x for x in TABLES if x not in tables], time.monotonic()
    failed = []
    for number, table in enumerate(chosen, 1):
        print(f"== {table}: table {number} of {len(chosen)}, after {time.monotonic() - start:.0f} s", flush=True)
        try:
            tables[table] = _measure(table, options, run)
        except subprocess.CalledProcessError:  # It has printed its error.
            failed.append(table)
        else:
            _save(run, tables)
            write_pages()
    if failed:
        sys.exit(f"These tables failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()

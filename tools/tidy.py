"""Runs clang-tidy on a build folder's sources, a unity batch at a time, and checks that each file compiles alone.

File by file, most of the time goes to the standard headers. A batch is joined into one text, and not included, because
some checks look at the main file only.
"""

import bisect
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_OURS = re.compile(rf"{re.escape(str(ROOT))}/(src|python|tests|examples)/")
_INCLUDE = re.compile(r'^#include [<"](.+)[>"].*$', re.MULTILINE)


def _failure(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return (result.stdout + result.stderr or f"{command[0]} failed\n") if result.returncode else ""


def _tidy(sources: list[Path], flags: list[str], joined: Path) -> str:
    """Findings name their own files and lines."""
    texts, firsts, included = [], [0], set[str]()
    for source in sources:
        text = source.read_text()
        texts.append(_INCLUDE.sub(lambda line: "" if line[1] in included else line[0], text))
        included.update(_INCLUDE.findall(text))
        firsts.append(firsts[-1] + text.count("\n"))
    joined.write_text("".join(texts))
    folders = [f"-iquote{folder}" for folder in {source.parent for source in sources}]

    def place(found: re.Match[str]) -> str:
        index = bisect.bisect_left(firsts, int(found[1])) - 1
        return f"{sources[index]}:{int(found[1]) - firsts[index]}"

    report = _failure("clang-tidy-22", "-quiet", f"--config-file={ROOT}/.clang-tidy", joined, "--", *flags, *folders)
    return re.sub(rf"{re.escape(str(joined))}:(\d+)", place, report)


def _precompile(sources: list[Path], build: Path) -> list[str | Path]:
    headers = {name for source in sources for name in re.findall(r"#include <(\w+)>", source.read_text())}
    (build / "standard.h").write_text("".join(f"#include <{name}>\n" for name in sorted(headers)))
    command = ["clang++-22", "-std=gnu++20", "-fpch-instantiate-templates", "-xc++-header", "standard.h"]
    subprocess.run([*command, "-o", "standard.pch"], cwd=build, check=True)
    return ["-Xclang", "-fno-validate-pch", "-include-pch", build / "standard.pch"]


def main(build: Path) -> str:
    batches = []
    for entry in json.loads((build / "compile_commands.json").read_text()):
        file = Path(entry["file"])
        members = _INCLUDE.findall(file.read_text()) if file.parent.name == "Unity" else [str(file)]
        words = shlex.split(entry["command"])
        if all(map(_OURS.match, members)):
            batches.append(([Path(member) for member in members], words[1 : words.index("-o")]))
    if not batches:
        return f"{build} compiles none of the project's sources"
    united = [(source, flags) for sources, flags in batches if len(sources) > 1 for source in sources]
    standard = _precompile([source for source, _ in united], build)
    jobs = [
        partial(_tidy, sources, flags, build / f"joined_{index}{sources[0].suffix.replace('.cu', '.cpp')}")
        for index, (sources, flags) in enumerate(batches)
    ]
    jobs += [partial(_failure, "clang++-22", "-fsyntax-only", "-xc++", *standard, *flags, one) for one, flags in united]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return "".join(pool.map(lambda job: job(), jobs))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()) or None)

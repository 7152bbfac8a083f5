"""Prints the share of the multiply rate that llvm-mca expects of each Arm product's inner loop.

It needs aarch64-linux-gnu-g++ and llvm-mca-22. The figures are a model's, which takes every load to hit the cache.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

SOURCE = Path(__file__).parent.parent / "src"
#: Each core with the multiplying instructions that it has.
CORES = {
    "neoverse-n1": ("fmla", "sdot"),
    "neoverse-v1": ("fmla", "fmlal", "bfmmla", "sdot"),
    "neoverse-v2": ("fmla", "fmlal", "bfmmla", "sdot"),
}
#: The functions with a whole register tile.
TILES = {
    "fmla": r"strip<float, \S+\)0, (?P<operand>\w+), 6, 4>",
    "fmlal": r"strip<float, \S+\)[1-9], (?P<operand>\w+), 6, 4>",
    "bfmmla": r"mmla_tiles<(?P<operand>\w+), 6, 4>",
    "sdot": r"(?P<operand>score_with|add_weighted)<\S+\)7>",
}
OPERANDS = {"false": "In rows", "true": "Transposed", "score_with": "Queries", "add_weighted": "Weights"}
#: As cmake/Kernels.cmake has them.
FLAGS = "-std=c++20 -O2 -fPIC -fno-tree-vectorize -fno-tree-slp-vectorize -DHEADWISE_ISA=neon -DHEADWISE_ISA_neon"


def output_of(command: list[str], text: str) -> str:
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def assembly() -> str:
    files = ("gemm/product", "gemm/packed_product", "gemm/mmla_product", "gemv/block_products")
    unit = "".join(f'#include "engine/cpu/kernels/{name}.cpp"\n' for name in files)
    folders = [f"-I{SOURCE}", f"-I{SOURCE.parent / 'include'}"]
    mangled = output_of(["aarch64-linux-gnu-g++", *FLAGS.split(), *folders, "-S", "-o-", "-xc++", "-"], unit)
    return output_of(["aarch64-linux-gnu-c++filt"], mangled)


def loops(function: str) -> Iterator[list[str]]:
    """The instructions of each loop that has no other branch in it."""
    for block in re.finditer(r"^(\.L\d+):\n(?=((?:(?!\t(?:b|b\w\w|[ct]bn?z)\t).*\n)*.*\s\1\n))", function, re.M):
        yield re.findall(r"^\t([a-z].*)", block[2], re.M)


def cycles(core: str, instructions: list[str]) -> float:
    report = output_of(["llvm-mca-22", "-mtriple=aarch64", f"-mcpu={core}", "-iterations=200"], "\n".join(instructions))
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / 200


def main() -> None:
    functions = re.findall(r"^(void [^\n]*):\n(.*?)\.cfi_endproc", assembly(), re.M | re.S)
    print("| Instruction | Left operand |", " | ".join(CORES), "|")
    for name, pattern in TILES.items():
        tiles = [(match["operand"], body) for title, body in functions if (match := re.search(pattern, title))]
        if not tiles:
            sys.exit(f"found no register tile of {name}")
        for operand, body in sorted(tiles):
            # Of the loops with the most multiplications, the shorter is the one that does not prefetch.
            loop = max(loops(body), key=lambda lines: (sum(line.startswith(name) for line in lines), -len(lines)))
            alone = [line for line in loop if line.startswith(name)]
            shares = [
                f"{cycles(core, alone) / cycles(core, loop):.0%}" if name in CORES[core] else "" for core in CORES
            ]
            print(f"| `{name}` |", OPERANDS[operand], "|", " | ".join(shares), "|")


if __name__ == "__main__":
    main()

"""Writes src/models/runtime/case_folding.inc from Unicode's CaseFolding.txt, which Debian has in `unicode-data`.

Saved models depend on the table. One from a later Unicode folds more letters, and so needs a new `Folding`.
"""

import sys
from pathlib import Path

TABLE = Path(__file__).parents[1] / "src/models/runtime/case_folding.inc"


def foldings(lines: list[str]) -> dict[int, list[int]]:
    """The full folding, which has the statuses C and F."""
    records = [line.split("; ") for line in lines if line and not line.startswith("#")]
    return {int(code, 16): [int(x, 16) for x in to.split()] for code, status, to, _ in records if status in "CF"}


def runs(single: dict[int, int]) -> list[list[int]]:
    """First, last, step and shift of each run of letters that move alike."""
    found: list[list[int]] = []
    for code, folded in sorted(single.items()):
        first, last, step, shift = found[-1] if found else (0, 0, 0, 0)
        if shift == folded - code and code - last in ((1, 2) if first == last else (step,)):
            found[-1][1:3] = code, code - last
        else:
            found.append([code, code, 1, folded - code])
    return found


def array(declaration: str, rows: list[str]) -> str:
    lines = ("    " + " ".join(f"{{{row}}}," for row in rows[start : start + 3]) for start in range(0, len(rows), 3))
    return f"constexpr {declaration}[] = {{\n" + "\n".join(lines) + "\n};\n"


def main(source: Path) -> None:
    lines = source.read_text(encoding="utf-8").splitlines()
    table = foldings(lines)
    single = {code: to[0] for code, to in table.items() if len(to) == 1}
    several = [f"{code:#x}, {{{', '.join(map(hex, to))}}}" for code, to in sorted(table.items()) if len(to) > 1]
    TABLE.write_text(
        f"// Written by tools/case_folding.py from {lines[0][2:]} of the Unicode Character Database.\n"
        f"// The data are {lines[2][2:]}, under the terms at https://www.unicode.org/terms_of_use.html.\n"
        + array("Run runs", [f"{a:#x}, {b:#x}, {step}, {shift}" for a, b, step, shift in runs(single)])
        + array("Expansion expansions", several),
        encoding="utf-8",
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))

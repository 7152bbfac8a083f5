"""Follows docs/c.md in this checkout. tools/test_packages.sh follows it with an installed wheel."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import require_program

PAGE = (Path(__file__).parents[2] / "docs/c.md").read_text()
(PROGRAM,), (PLAIN, WITH_PKG_CONFIG) = (re.findall(rf"^```{x}\n(.*?)^```$", PAGE, re.S | re.M) for x in ("c", "sh"))


@pytest.mark.parametrize("tool", ["cc", "pkg-config"])
def test_the_program_links_and_prints_what_it_says(tool, tmp_path):
    require_program(tool)
    (tmp_path / "main.c").write_text(PROGRAM)
    commands = PLAIN if tool == "cc" else f"{PLAIN}rm main\n{WITH_PKG_CONFIG}./main"
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    printed = subprocess.check_output(["sh", "-ec", commands], cwd=tmp_path, env=environment, text=True)
    assert set(printed.splitlines()) == {re.search(r"printf.*/\* (.*) \*/", PROGRAM)[1]}

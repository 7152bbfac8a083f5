"""python -m sweep [--table FILE] [--no-compile | --unpad] [FAMILY ...]: each family runs in a process of its own."""

import argparse
import collections
import gc
import importlib
import multiprocessing
import os
import resource
import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from . import compare, lists, unpadding
from .compare import Outcome

MODELS = Path(transformers.__file__).parent / "models"
MOST_SECONDS, MOST_BYTES = 45, 8 << 30


class TookTooLong(BaseException):
    """Not an Exception, which would count as a guess that failed."""


def _give_up(*_: Any) -> None:
    raise TookTooLong


def sweep_family(family: str, check: Callable[[Any], Outcome]) -> tuple[str, dict[str, Outcome]]:
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    signal.signal(signal.SIGPROF, _give_up)  # It counts processor time, so a busy machine gives the same table.
    torch.set_num_threads(1)
    outcomes = {}
    for path in sorted((MODELS / family).glob("modeling_*.py")):
        try:
            module = importlib.import_module(f"transformers.models.{family}.{path.stem}")
        except ImportError as error:
            outcomes[path.stem] = Outcome("not built", str(error))
            continue
        for name in getattr(module, "__all__", ()):
            member: Any = getattr(module, name)
            if (
                isinstance(member, type)
                and issubclass(member, transformers.PreTrainedModel)
                and getattr(member, "forward", None) is not torch.nn.Module.forward
            ):
                try:
                    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
                    outcomes[name] = check(member)
                except TookTooLong:
                    outcomes[name] = Outcome("not built", f"it takes over {MOST_SECONDS} seconds")
                signal.setitimer(signal.ITIMER_PROF, 0)
    return family, outcomes


def main() -> int:
    parser = argparse.ArgumentParser("sweep")
    parser.add_argument("families", nargs="*", help="folders of transformers/models; all by default")
    parser.add_argument("--table", type=Path, help="where to write the list of classes")
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--unpad", action="store_true", help="check unpad instead")
    arguments = parser.parse_args()
    check = unpadding.compare if arguments.unpad else partial(compare.compare, compiles=not arguments.no_compile)
    page = lists.UNPADDED if arguments.unpad else lists.SERVED
    names = arguments.families or sorted({path.parent.name for path in MODELS.glob("*/modeling_*.py")} - {"auto"})
    if unknown := [name for name in names if not any((MODELS / name).glob("modeling_*.py"))]:
        parser.error(f"transformers has no family {unknown[0]}")
    transformers.logging.set_verbosity(50)
    importlib.import_module("torch._dynamo.backends.debugging")  # Once, for all the processes.
    gc.freeze()  # Or each process would copy every page of the imports, at its first collection.
    families = {}
    with multiprocessing.get_context("fork").Pool(min(len(os.sched_getaffinity(0)), 8), maxtasksperchild=1) as pool:
        for family, outcomes in pool.imap_unordered(partial(sweep_family, check=check), names):
            families[family] = outcomes
            for name, outcome in outcomes.items():
                print(
                    f"[{len(families)}/{len(names)}] {family} {name}: {outcome.verdict}. {outcome.detail}", flush=True
                )
    counts = collections.Counter(x.verdict for outcomes in families.values() for x in outcomes.values())
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in page.legend))
    if arguments.table is not None:
        arguments.table.write_text(lists.page_text(page, families))
    # If no model could be built, nothing was checked.
    return 1 if counts["wrong"] or counts.total() == counts["not built"] else 0


if __name__ == "__main__":
    sys.exit(main())

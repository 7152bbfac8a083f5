"""Whether Headwise helps a program, and by how much."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from ..._engine import hooks
from .report import Profile


@contextmanager
def profile(file: TextIO | None = None) -> Iterator[Profile]:
    """Runs a block with `headwise.torch.enabled()`, and then prints what its attention cost, to `file` or stdout.

    The report has attention's share of the time, each shape with its calls and its speed against PyTorch, what fell
    back and why, and the share of padding. The result holds the same figures once the block has ended.
    """
    from ...torch import enabled
    from .tally import Tally

    found, tally = Profile(), Tally()
    with enabled():
        hooks.profiles.append(tally)
        start, is_interrupted = time.perf_counter(), False
        try:
            yield found
        except KeyboardInterrupt:
            is_interrupted = True
            raise
        finally:
            seconds = time.perf_counter() - start
            hooks.profiles.remove(tally)
            tally.fill(found, seconds, compares=not is_interrupted)
            print(found, file=file or sys.stdout)

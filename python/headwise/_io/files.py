"""Writing users' files."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .. import _core

StrPath = str | os.PathLike[str]
FIGURE_SUFFIXES = (".png", ".svg", ".pdf")


def check_writable(path: Path, *inputs: Path | None) -> None:
    """Fails before long work is done, not after. `inputs` are files that must not be overwritten."""
    if path.exists() and any(other is not None and other.exists() and path.samefile(other) for other in inputs):
        raise ValueError(f"{path} is also an input, and would be overwritten; choose another name")
    if path.is_dir():
        raise ValueError(f"{path} is a folder; expected the name of a file")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} exists, and is not an ordinary file")
    if not path.parent.is_dir():
        raise ValueError(f"{path} cannot be written: there is no folder {path.parent}")


def _is_full(folder: Path) -> bool:
    """Some file systems give no sizes at all."""
    usage = shutil.disk_usage(folder)
    return usage.total > 0 and usage.free == 0


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """An empty draft with the same suffix, which replaces `path` only if the block succeeds."""
    check_writable(path)
    file = _core.AtomicFile(path, Path(f".partial{path.suffix}"))
    draft = file.draft()
    try:
        yield draft
        file.commit()
    except Exception as error:
        # Writers name the draft or nothing, and some wrap the system's error or drop it.
        if getattr(error, "errno", None) == errno.ENOSPC or _is_full(draft.parent):
            raise OSError(errno.ENOSPC, "The disk is full", str(path)) from None
        raise
    finally:
        del file  # Which removes the draft, though a traceback may keep this frame.


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as temporary:
        temporary.write_text(text, encoding="utf-8")

"""Writing users' files, and the rule on replacing them.

A file that the user named may be replaced: see `check_writable`. One that they did not name, such as a default name or
a file inside a named folder, may be replaced only if Headwise wrote it and nobody has changed it since: see
`check_unnamed`. An input is never replaced. Check every output before any work, and write each through `atomic_path`.
"""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .. import _core
from .log import log
from .stamps import is_ours_and_unchanged, stamp

StrPath = str | os.PathLike[str]
FIGURE_SUFFIXES = (".png", ".svg", ".pdf")
#: Formats that people ask for by naming a file so.
_FORMAT_SUFFIXES = (
    *(".jpg", ".jpeg", ".gif", ".webp", ".tif", ".tiff", ".eps", ".csv", ".tsv", ".xlsx", ".json", ".npy", ".npz"),
    *(".onnx", ".pt", ".pth", ".keras", ".h5", ".gguf", ".pkl", ".py"),
)


def check_writable(path: Path, *inputs: Path | None) -> None:
    """For a file that the user named. It must be none of `inputs`, by any link or spelling."""
    if path.exists() and any(other is not None and other.exists() and path.samefile(other) for other in inputs):
        raise ValueError(f"{path} is also an input, and would be overwritten; choose another name")
    if path.is_dir():
        raise ValueError(f"{path} is a folder; expected the name of a file")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} exists, and is not an ordinary file")
    if not path.parent.is_dir():
        raise ValueError(f"{path} cannot be written: there is no folder {path.parent}")


def check_unnamed(path: Path, *inputs: Path | None, force: bool) -> None:
    """For a file whose name Headwise chose. `force` replaces the user's file there, but still no input."""
    check_writable(path, *inputs)
    if path.exists() and not force and not is_ours_and_unchanged(path):
        raise ValueError(
            f"{path} exists, and may be your own work: Headwise cannot tell that it wrote it and that it is unchanged. "
            "Move it, choose another name, or replace it with --force (force=True in Python)"
        )


def warn_if_misnamed(path: Path, contents: str, advice: str) -> None:
    """For a file that gets the same `contents` under any name."""
    if path.suffix.lower() in _FORMAT_SUFFIXES:
        log.warning("%s will hold %s, in spite of its name; %s", path, contents, advice)


def _is_full(folder: Path) -> bool:
    """Some file systems give no sizes at all."""
    usage = shutil.disk_usage(folder)
    return usage.total > 0 and usage.free == 0


@contextmanager
def atomic_path(path: Path, *, mode: int | None = None) -> Iterator[Path]:
    """An empty draft with the same suffix, which replaces `path` only if the block succeeds.

    A file that is replaced keeps its permissions. A new one gets `mode`, less the umask.
    """
    check_writable(path)
    file = _core.AtomicFile(path, Path(f".partial{path.suffix}"))
    draft = file.draft()
    try:
        # A new file's draft begins as 0o666 less the umask, which tells the umask without changing it.
        mode = None if mode is None or path.exists() else mode & draft.stat().st_mode & 0o666
        if mode is not None:
            draft.chmod(mode | 0o600)
        yield draft
        stamp(draft, path)
        if mode is not None:
            draft.chmod(mode)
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

"""How Headwise recognises a file that it wrote, and that nobody has changed since.

A stamp is a digest of the file's name and contents. It is kept in an extended attribute, which stays with the file when
its folder moves. Where there are none, as on macOS and Windows, it is kept in the user's cache folder. A lost stamp
does no harm: the file then counts as the user's.
"""

import hashlib
import os
import sys
from contextlib import suppress
from pathlib import Path

_ATTRIBUTE = "user.headwise.sha256"


def _digest(contents: Path, target: Path) -> bytes:
    digest = hashlib.sha256(os.fsencode(target.name) + b"\0")
    with contents.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest().encode()


def _record(target: Path) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache")).expanduser()
    return cache / "headwise" / "written" / hashlib.sha256(os.fsencode(target)).hexdigest()


def stamp(draft: Path, path: Path) -> None:
    """Marks a finished draft that is about to become `path`."""
    target = path.resolve()
    digest = _digest(draft, target)
    if sys.platform == "linux":
        with suppress(OSError):
            os.setxattr(draft, _ATTRIBUTE, digest)
            return
    with suppress(OSError, RuntimeError):  # The latter means that there is no home folder.
        record = _record(target)
        record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        record.write_bytes(digest)


def is_ours_and_unchanged(path: Path) -> bool:
    target, stamps = path.resolve(), []
    if sys.platform == "linux":
        with suppress(OSError):
            stamps.append(os.getxattr(target, _ATTRIBUTE))
    with suppress(OSError, RuntimeError):
        stamps.append(_record(target).read_bytes())
    return bool(stamps) and os.access(target, os.R_OK) and _digest(target, target) in stamps

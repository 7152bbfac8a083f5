"""What a program's file says of its ggml and of its flags."""

import mmap
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

_FUSED_FLAGS = ("-fa", "--flash-attn")
_WRAPPERS = ("chrt", "env", "ionice", "nice", "nohup", "numactl", "stdbuf", "taskset", "time", "timeout")
_OFF = ("0", "off", "false", "disabled")


def _contains(program: Path, text: str) -> bool:
    """Whether the program is an ELF file that has this text among its bytes."""
    if not os.access(program, os.R_OK):
        return False
    with program.open("rb") as file:
        if file.read(4) != b"\x7fELF":
            return False
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            return contents.find(text.encode()) >= 0


def unwrapped(program: Path, arguments: Sequence[str]) -> tuple[Path, Sequence[str]]:
    """The program that one such as `nice` starts, and its own arguments."""
    for place, word in enumerate(arguments if program.name in _WRAPPERS else ()):
        if found := shutil.which(word):
            return unwrapped(Path(found), arguments[place + 1 :])
    return program, arguments


def unreachable_reason(program: Path) -> str | None:
    """Why no preloaded library can serve it, as far as its own file tells."""
    if program.stat().st_mode & 0o6000:
        return "it is set-user-ID or set-group-ID, so Linux does not preload libraries into it"
    # Ollama has a plain ggml inside, and loads a faster one as a library.
    has_own_ggml = _contains(program, "FLASH_ATTN_EXT") and not _contains(program, "OLLAMA_HOST")
    if has_own_ggml and not _contains(program, "libggml-base"):
        return "it has ggml linked statically. Use a build with shared libraries (-DBUILD_SHARED_LIBS=ON)"
    return None


class FusedAttention(NamedTuple):
    """What turns it on where the program leaves it off, and the user has not chosen."""

    arguments: Sequence[str] = ()
    environment: Mapping[str, str] = {}
    #: How the user has turned it off, if they have.
    turned_off_by: str | None = None


def _chosen_value(arguments: Sequence[str]) -> str | None:
    """What follows the last of llama.cpp's flags."""
    places = [place for place, word in enumerate(arguments) if word.replace("_", "-") in _FUSED_FLAGS]
    return [*arguments, ""][places[-1] + 1] if places else None


def fused_attention(program: Path, arguments: Sequence[str], environment: Mapping[str, str]) -> FusedAttention:
    """A program is recognised by the flags and variables that its file names."""
    if _contains(program, "OLLAMA_HOST"):
        is_off = environment.get("OLLAMA_FLASH_ATTENTION", "").lower() in _OFF
        return FusedAttention(turned_off_by="OLLAMA_FLASH_ATTENTION" if is_off else None)
    if _contains(program, "--diffusion-fa"):
        return FusedAttention(() if {"--diffusion-fa", "--fa"} & set(arguments) else ("--diffusion-fa",))
    if flags := [word for word in arguments if word in ("-nfa", "--no-flash-attn")]:
        return FusedAttention(turned_off_by=flags[0])
    if (value := _chosen_value(arguments)) is not None:
        return FusedAttention(turned_off_by=f"-fa {value}" if value in _OFF else None)
    if (value := environment.get("LLAMA_ARG_FLASH_ATTN")) is not None:
        return FusedAttention(turned_off_by="LLAMA_ARG_FLASH_ATTN" if value in _OFF else None)
    if _contains(program, "--flash-attn <0|1>"):  # llama-bench, until it too got `auto`.
        return FusedAttention(("-fa", "1"))
    # Since September 2025 llama.cpp's default is `auto`, which is on unless a GPU lacks it. That is left alone.
    if _contains(program, "LLAMA_ARG_FLASH_ATTN") and not _contains(program, "on|off|auto"):
        return FusedAttention(environment={"LLAMA_ARG_FLASH_ATTN": "1"})
    is_older_whisper = (
        _contains(program, "libwhisper") and _contains(program, "--flash-attn") and not _contains(program, "-nfa")
    )
    return FusedAttention(("-fa",) if is_older_whisper else ())

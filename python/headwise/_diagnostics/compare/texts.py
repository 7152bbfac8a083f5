"""The texts that a job runs on."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..._io.text import read_text

BATCH = 32
#: Of a file, so that a comparison takes minutes at most.
MOST_TEXTS, MOST_PROMPT_TOKENS = 256, 8192
NEW_TOKENS = 32
SAMPLE_PROMPT_TOKENS = 4096
SENTENCES = (
    "A cat sleeps on the warm windowsill.",
    "The central bank raised interest rates again this quarter.",
    "A kitten is napping in the sun.",
    "Borrowing is getting more expensive.",
)


@dataclass(frozen=True)
class Texts:
    lines: list[str]
    #: False for the sample.
    are_given: bool

    def batches(self) -> list[list[str]]:
        lines = self.lines[:MOST_TEXTS]
        return [lines[first : first + BATCH] for first in range(0, len(lines), BATCH)]

    def describe_batches(self) -> str:
        count = min(len(self.lines), MOST_TEXTS)
        return f"{count} {'of your' if self.are_given else 'sample'} texts"

    def prompt(self) -> tuple[str, int]:
        """All as one text, and the most tokens to take of it."""
        limit = MOST_PROMPT_TOKENS if self.are_given else SAMPLE_PROMPT_TOKENS
        # No token is this long, and the rest would only take time to tokenize.
        return "\n".join(self.lines if self.are_given else self.lines * 4)[: 64 * limit], limit


def mixed_lengths(count: int, shortest: int, longest: int, real_share: float) -> np.ndarray:
    """In a fixed, shuffled order, along the power curve that fills `real_share` of a batch padded to the longest."""
    curves = np.round(shortest + (longest - shortest) * np.linspace(0, 1, count) ** np.logspace(-3, 1, 1000)[:, None])
    nearest = curves[np.abs(curves.sum(1) - real_share * count * longest).argmin()]
    return np.random.default_rng(0).permutation(nearest.astype(np.int64))


def read_texts(path: Path | None, encoding: str | None = None) -> Texts:
    """One on each line. With no file, a batch of sentences and paragraphs that is half padding."""
    if path is None:
        sentences = itertools.cycle(SENTENCES)
        return Texts([" ".join(itertools.islice(sentences, n)) for n in mixed_lengths(BATCH, 1, 24, 0.5)], False)
    lines = [text for line in read_text(path, encoding).split("\n") if (text := line.strip())]
    if not lines:
        raise ValueError(f"{path} has no text; expected one on each line")
    return Texts(lines, True)

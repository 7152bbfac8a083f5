"""Writes made-up data for an example network: python make_data.py sentiment"""

import argparse
import csv
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

rng = np.random.default_rng(0)


def pick(words: str) -> str:
    return str(rng.choice(words.split("|")))


def write_csv(path: Path, header: list[str], rows: Iterable[tuple[str, str]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([header, *rows])


def marked_sequences(samples: int, length: int, width: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Noise, to which each sample's class adds a direction of its own."""
    labels = rng.integers(classes, size=samples)
    x = rng.normal(size=(samples, length, width)) + 0.3 * rng.normal(size=(classes, width))[labels, None]
    return x.astype(np.float32), np.repeat(labels[:, None], length, axis=1)


def one_hot_task(length: int, width: int, classes: int) -> Callable[[Path, int], None]:
    def write(path: Path, samples: int) -> None:
        x, y = marked_sequences(samples, length, width, classes)
        np.savez(path, x=x, y=np.eye(classes, dtype=np.float32)[y])

    return write


def cross_attention(path: Path, samples: int) -> None:
    """Only the context shows the class."""
    context, y = marked_sequences(samples, 24, 256, 5)
    np.savez(path, x=rng.normal(size=(samples, 64, 256)).astype(np.float32), context=context, y=y[:, :1].repeat(64, 1))


def tagger(path: Path, samples: int) -> None:
    """A token's tag depends on itself and on the first token. Zeros pad the rows."""
    x = rng.integers(1, 60, (samples, 40)) * (np.arange(40) < rng.integers(10, 41, (samples, 1)))
    np.savez(path, x=x, y=x % 3 + 3 * (x[:, :1] % 3))


def sentiment(path: Path, samples: int) -> None:
    """Only the order of the words tells: what follows "but" counts."""
    opinions = {"positive": "great|lovely|superb|fine", "negative": "awful|dull|poor|bad", "neutral": "average|okay"}

    def review() -> tuple[str, str]:
        labels = [pick("|".join(opinions)) for _ in range(rng.integers(1, 3))]
        clauses = (f"the {pick('food|film|room|music|staff')} was {pick(opinions[label])}" for label in labels)
        return ", but ".join(clauses).capitalize() + ".", labels[-1]

    write_csv(path, ["text", "label"], (review() for _ in range(samples)))


def language_model(path: Path, samples: int) -> None:
    def sentence() -> str:
        who, whom = rng.choice(["fox", "owl", "badger", "heron", "otter"], 2, replace=False)
        gift = pick("a pear|a stone|a song|the key")
        return f"The {who} gave the {whom} {gift}, and the {whom} thanked the {who}.\n"

    path.write_text("".join(sentence() for _ in range(samples)), encoding="utf-8")


def translator(path: Path, samples: int) -> None:
    small = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen"
    units = [*small.split(), "sixteen", "seventeen", "eighteen", "nineteen"]
    tens = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]

    def in_words(number: int) -> str:
        for size, name in ((1000, "thousand"), (100, "hundred")):
            if number >= size:
                return f"{in_words(number // size)} {name}" + (f" {in_words(number % size)}" if number % size else "")
        return (
            units[number] if number < 20 else tens[number // 10 - 2] + (f" {units[number % 10]}" if number % 10 else "")
        )

    numbers = rng.integers(10 ** rng.integers(2, 6, samples))
    write_csv(path, ["source", "target"], ((in_words(number), str(number)) for number in numbers))


#: The writer, the file's suffix and the usual number of samples.
EXAMPLES = {
    "self_attention": (one_hot_task(128, 512, 10), ".npz", 128),
    "stacked_attention": (one_hot_task(100, 384, 20), ".npz", 128),
    "cross_attention": (cross_attention, ".npz", 256),
    "tagger": (tagger, ".npz", 4000),
    "sentiment": (sentiment, ".csv", 2000),
    "language_model": (language_model, ".txt", 2000),
    "translator": (translator, ".csv", 4000),
}


def make(name: str, folder: Path, samples: int | None = None) -> Path:
    write, suffix, usual = EXAMPLES[name]
    write(folder / (name + suffix), samples or usual)
    return folder / (name + suffix)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=EXAMPLES)
    parser.add_argument("--out", type=Path, default=Path(), help="the folder to write to")
    parser.add_argument("--samples", type=int)
    arguments = parser.parse_args()
    print(make(arguments.name, arguments.out, arguments.samples))

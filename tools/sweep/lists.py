"""Writes the sweep's results as a page, with one class to a line so that it can be searched."""

import collections
from typing import NamedTuple

import transformers

from .compare import Outcome


class Page(NamedTuple):
    heading: str
    #: For each verdict, its name on the page and what it means.
    legend: dict[str, tuple[str, str]]


_NOT_CHECKED = (
    "Not checked",
    "The sweep found no small model and inputs on which `eager` itself runs and is stable, so this is not known",
)
_WRONG = "Wrong", "Headwise raises an error, or its result differs from `eager`'s"

SERVED = Page(
    f"""# Which classes of transformers are served

A model is served if [its attention runs on Headwise](switching.md#transformers). Search this page for the class that
`architectures` names in your model's `config.json`, or start with [the short table of checkpoints](checkpoints.md).

`make test-sweep` writes this page, for transformers {transformers.__version__}. The sweep builds each class with small
random weights, and compares Headwise with `eager`: with and without padding, under a dispatch mode, compiled, and in
`generate` with a dynamic and a static cache. Most models that take both images and text are run on text alone, and
their vision models are run as classes of their own.
""",
    {
        "served": ("Served", "All of its attention runs on Headwise"),
        "served in part": (
            "Served in part",
            "Some of its layers have attention code of their own, and run as under `eager`, with a warning",
        ),
        "left to eager": (
            "Not served",
            "It has attention code of its own, or no attention. It runs as under `eager`, with a warning",
        ),
        "not built": _NOT_CHECKED,
        "wrong": _WRONG,
    },
)
UNPADDED = Page(
    f"""# Which classes of transformers are unpadded

A model is unpadded if [`unpad`](unpad.md) makes it skip its padding. Search this page for the class that
`architectures` names in your model's `config.json`, or start with [the short table of checkpoints](checkpoints.md).

`make test-sweep` writes this page, for transformers {transformers.__version__}. The sweep builds each class with small
random weights, and compares the unpadded model with `eager`: with padding on the right, on the left and inside the
texts, on longer rows, and in `generate`.
""",
    {
        "unpadded": ("Unpadded", "It skips its padding"),
        "padded": ("Still padded", "`unpad` accepts it, but the sweep's calls compute their padding, with a warning"),
        "refused": (
            "Refused",
            "`unpad` raises an error that gives the reason, such as that the model takes images or sound",
        ),
        "not built": _NOT_CHECKED,
        "wrong": _WRONG,
    },
)


def page_text(page: Page, families: dict[str, dict[str, Outcome]]) -> str:
    rows = sorted((family, name, x.verdict) for family, outcomes in families.items() for name, x in outcomes.items())
    counts = collections.Counter(verdict for _, _, verdict in rows)
    lines = [page.heading, "| Result | Classes | Meaning |", "|---|--:|---|"]
    lines += [f"| {word} | {counts[x]:,} | {meaning} |" for x, (word, meaning) in page.legend.items() if counts[x]]
    lines += ["", "| Class | Family | Result |", "|---|---|---|"]
    lines += [f"| {name} | {family} | {page.legend[verdict][0]} |" for family, name, verdict in rows]
    return "\n".join(lines) + "\n"

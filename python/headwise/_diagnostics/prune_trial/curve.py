"""Quality and speed against the number of heads kept."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..._io.plots import plot_curves
from ...transformers._prune.layout import count_heads
from ...transformers._prune.ranking import Batch, has_labels, is_for, outputs_of, prune_in_rounds
from ..bench.timing import median_seconds
from .samples import Samples


class Point(NamedTuple):
    heads: int
    parameters: int
    #: By the measure's name. The last is the one to draw.
    quality: dict[str, float]
    speed: float


def _against_labels(model: Any, batch: Batch) -> tuple[int, dict[str, Tensor]]:
    """The number of predictions, and each measure's mean over them."""
    output, labels = model(**batch), batch["labels"]
    if labels.is_floating_point():
        return len(labels), {"Loss": output.loss}
    guesses = output.logits.argmax(-1)
    if labels.dim() == 2:  # A language model predicts each next token.
        guesses, labels = guesses[:, :-1], labels[:, 1:]
    are_right = (guesses == labels)[labels >= 0]
    return len(are_right), {"Loss": output.loss, "Accuracy": are_right.float().mean()}


def _against_outputs(model: Any, batch: Batch, target: Tensor) -> tuple[int, dict[str, Tensor]]:
    output = outputs_of(model, batch)
    measures = {"Error": (output - target).square().sum() / len(output), "Size": target.square().sum() / len(output)}
    if is_for(model, "QuestionAnswering"):
        is_padding = batch["attention_mask"][..., None] == 0
        found, expected = (x.masked_fill(is_padding, -torch.inf).argmax(1) for x in (output, target))
        measures["Agreement"] = (found == expected).all(1).float().mean()
    elif is_for(model, "TokenClassification"):
        is_real = batch["attention_mask"] != 0
        measures["Agreement"] = (((output.argmax(2) == target.argmax(2)) & is_real).sum(1) / is_real.sum(1)).mean()
    elif output.dim() == 3:
        measures["Similarity"] = functional.cosine_similarity(output.sum(1), target.sum(1)).mean()
    elif output.shape[1] > 1:
        measures["Agreement"] = (output.argmax(1) == target.argmax(1)).float().mean()
    return len(output), measures


@torch.no_grad()
def quality_of(model: Any, batches: list[Batch], targets: list[Tensor]) -> dict[str, float]:
    """`targets` are the unpruned outputs, if there are no labels."""
    sums: Counter[str] = Counter()
    for index, batch in enumerate(batches):
        count, measures = _against_outputs(model, batch, targets[index]) if targets else _against_labels(model, batch)
        sums.update({"count": count} | {name: count * float(x) for name, x in measures.items()})
    total = sums.pop("count")
    distance = {"Distance": (sums.pop("Error") / (sums.pop("Size") or 1)) ** 0.5} if targets else {}
    return distance | {name: x / total for name, x in sums.items()}


@torch.no_grad()
def _speed(model: Any, smaller: Any, batch: Batch) -> float:
    inputs = {name: x for name, x in batch.items() if name != "labels"}
    seconds = median_seconds({"before": partial(model, **inputs), "after": partial(smaller, **inputs)}, 7, budget=2)
    return seconds["before"] / seconds["after"]


def prune_and_measure(
    model: Any, smaller: Any, samples: Samples, keep: int, on_progress: Callable[[int, int], object]
) -> list[Point]:
    """Prunes `smaller`, a copy of `model`. There is a point for the start, and one for each round."""
    scored, points = samples.scored, list[Point]()
    with torch.no_grad():
        targets = [outputs_of(model, batch) for batch in scored if not has_labels(batch)]
    for heads in chain([count_heads(smaller)], prune_in_rounds(smaller, samples.ranked, keep, on_progress)):
        speed = _speed(model, smaller, scored[(len(scored) - 1) // 2]) if points else 1.0
        points.append(Point(heads, smaller.num_parameters(), quality_of(smaller, scored, targets), speed))
    return points


def plot_points(points: list[Point], title: str, path: Path) -> None:
    measure = [*points[0].quality][-1]
    quality, speed = {x.heads: x.quality[measure] for x in points}, {x.heads: x.speed for x in points}
    plot_curves(title, "heads kept", {measure: {"": quality}, "Speed-up": {"": speed}}, path)

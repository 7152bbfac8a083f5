"""Checks that a rewritten model agrees with its original, block by block and as a whole."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ..._engine.runtime import get_num_threads
from ...onnxruntime._files import load
from .probes import add_rounding_noise, noise_feeds, put_side_by_side
from .runner import Outcome, RunError, Runner, differences, running, timed
from .samples import Feeds

TOLERANCE = 1e-3
_ROUNDS = 3
#: A quantized model's outputs may move this many times as far as the farthest of so many draws of noise moves them.
_NOISE_MARGIN, _MOST_DRAWS = 2, 8


@dataclass
class Trial:
    before: Outcome
    after: Outcome
    difference: float
    #: How far rounding noise moves the stock outputs, where the tolerance alone was not enough.
    noise: float | None


def is_quantized(model: ir.Model) -> bool:
    nodes = [*model.graph.all_nodes(), *(node for body in model.functions.values() for node in body.all_nodes())]
    return any("quantize" in node.op_type.lower() or node.op_type == "MatMulNBits" for node in nodes)


def first_that_runs(stock: Runner, candidates: Sequence[Feeds]) -> tuple[Feeds, Outcome]:
    for feeds in candidates:
        try:
            return feeds, stock.run(feeds)
        except RunError as error:
            cause = error
    raise ValueError(
        f"the original model does not run on the sample inputs, so nothing can be checked: {cause}\n"
        "Pass inputs of your own with --inputs, or skip the check with --no-check"
    )


def compare_blocks(original: Path, feeds: Feeds) -> tuple[float, list[int]]:
    """The largest difference of a block from ours on the same q, k and v, and the blocks that could not be run."""
    model = load(original)
    groups = put_side_by_side(model)
    numbers = [number for group in groups for number in group]
    if not numbers:
        return 0.0, []
    with running(model, get_num_threads()) as runner:
        runner.run(feeds)
        found = runner.block_differences(numbers)
    for group in groups:
        if not found.keys() >= set(group):
            # The inputs chose another branch, as a merged decoder's do. This one may or may not run on them.
            put_side_by_side(model := load(original), forced=group[0])
            with running(model, get_num_threads()) as runner:
                with suppress(RunError):
                    runner.run(feeds)
                found = runner.block_differences(numbers) | found
    return max(found.values(), default=0.0), [number for number in numbers if number not in found]


def check_blocks(original: Path, feeds: Feeds) -> tuple[float, list[int]]:
    largest, never_ran = compare_blocks(original, feeds)
    if largest > TOLERANCE:
        raise RuntimeError(f"the result was not written, since a block differs from the original by {largest:.1e}")
    return largest, never_ran


def allowed_differences(original: Path, feeds: Feeds, expected: Sequence[Any], found: np.ndarray) -> np.ndarray:
    """For each output. Rounding activations to 8 bits magnifies any change, by how much only a trial can tell.

    More noise is drawn only while the differences that were `found` are not yet explained.
    """
    allowed = np.full(len(found), TOLERANCE)
    if (found <= allowed).all() or not is_quantized(model := load(original)):
        return allowed
    add_rounding_noise(model)
    with running(model, get_num_threads()) as noisy:
        for draw in noise_feeds(_MOST_DRAWS):
            moved = differences(noisy.run(feeds | draw).outputs, expected)
            allowed = np.maximum(allowed, _NOISE_MARGIN * np.where(np.isfinite(moved), moved, 0))
            if (found <= allowed).all():
                break
    return allowed


def check_whole(
    model: ir.Model, original: Path, stock: Runner, feeds: Feeds, before: Outcome, announce: Callable[[str], None]
) -> Trial:
    """Compares the outputs of the rewritten `model` with those that `stock` gave, and times the two."""
    with running(model, get_num_threads()) as ours:
        announce("running the result")
        after = ours.run(feeds)
        found = differences(after.outputs, before.outputs)
        allowed = allowed_differences(original, feeds, before.outputs, found)
        if (wrong := found > allowed).any():
            raise RuntimeError(
                f"the result was not written, since it differs from the original by {found[wrong].max():.1e}"
            )
        final = timed({"before": stock, "after": ours}, feeds, {"before": before, "after": after}, _ROUNDS, announce)
    largest = float(found.max(initial=0))
    noise = float(allowed[found.argmax()]) / _NOISE_MARGIN if largest > TOLERANCE else None
    return Trial(final["before"], final["after"], largest, noise)

"""Checks that a rewritten model agrees with its original, block by block and as a whole."""

from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ...onnxruntime._files import load
from ...onnxruntime._graph import FLOAT16
from ..compare.comparison import Announce, Comparison, differences, timed
from ..compare.runner import Outcome, RunError, Runner
from .probes import add_rounding_noise, noise_feeds, put_side_by_side
from .samples import describe
from .sessions import Feeds, at_real_tokens, block_differences, running

_ROUNDS = 3
#: A quantized model's outputs may move this many times as far as the farthest of so many draws of noise moves them.
_NOISE_MARGIN, _MOST_DRAWS = 2, 8


def _nodes(model: ir.Model) -> list[ir.Node]:
    return [*model.graph.all_nodes(), *(node for body in model.functions.values() for node in body.all_nodes())]


def _has_float16(model: ir.Model) -> bool:
    values = [*model.graph.inputs, *(value for node in _nodes(model) for value in node.inputs)]
    return any(value is not None and value.dtype == FLOAT16 for value in values)


def activation_bits(model: ir.Model) -> int:
    """The fewest to which any activation may be rounded."""
    if any("quantize" in node.op_type.lower() or node.op_type == "MatMulNBits" for node in _nodes(model)):
        return 8
    return 16 if _has_float16(model) else 32


def tolerance_of(model: ir.Model) -> float:
    return 1e-2 if _has_float16(model) else 1e-3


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
    with running(model) as runner:
        runner.run(feeds)
        found = block_differences(runner, numbers)
    for group in groups:
        if not found.keys() >= set(group):
            # The inputs chose another branch, as a merged decoder's do. This one may or may not run on them.
            put_side_by_side(model := load(original), forced=group[0])
            with running(model) as runner:
                with suppress(RunError):
                    runner.run(feeds)
                found = block_differences(runner, numbers) | found
    return max(found.values(), default=0.0), [number for number in numbers if number not in found]


def check_blocks(original: Path, feeds: Feeds, tolerance: float) -> tuple[float, list[int]]:
    largest, never_ran = compare_blocks(original, feeds)
    if largest > tolerance:
        raise RuntimeError(f"the result was not written, since a block differs from the original by {largest:.1e}")
    return largest, never_ran


def _repeating(value: Any, row: int, rows: int) -> Any:
    """One sequence in the place of each, if the value has a row for each."""
    return value[[row] * rows] if isinstance(value, np.ndarray) and value.shape[:1] == (rows,) else value


def _noise(model: ir.Model, feeds: Feeds, mask: str | None) -> Generator[np.ndarray, None, None]:
    """How far each output of the stock model moves, for one harmless change after another."""
    add_rounding_noise(model)
    with running(model) as noisy:
        draws = noise_feeds(_MOST_DRAWS)
        calm = feeds | {name: np.zeros_like(coarseness) for name, coarseness in draws[0].items()}
        expected, real = noisy.run(calm).outputs, feeds.get(mask or "")
        # Dynamic scales come from the whole batch. So they change if its other sequences go, as if its padding goes.
        if real is not None:
            for row in (0, -1):
                alone = {name: _repeating(x, row, len(real)) for name, x in calm.items()}
                pair = ([_repeating(x, row, len(real)) for x in own] for own in (noisy.run(alone).outputs, expected))
                yield differences(*(at_real_tokens(outputs, alone[str(mask)]) for outputs in pair))
        for draw in draws:
            yield differences(*(at_real_tokens(x, real) for x in (noisy.run(feeds | draw).outputs, expected)))


def allowed_differences(original: Path, feeds: Feeds, mask: str | None, found: np.ndarray) -> np.ndarray:
    """For each output. Rounding activations to 8 bits magnifies any change, by how much only a trial can tell.

    More noise is drawn only while the differences that were `found` are not yet explained. `mask` names the input that
    says where the padding is, if that is left out.
    """
    allowed = np.full(len(found), tolerance_of(model := load(original)))
    if (found > allowed).any() and activation_bits(model) == 8:
        with closing(_noise(model, feeds, mask)) as draws:
            for moved in draws:
                allowed = np.maximum(allowed, _NOISE_MARGIN * np.where(np.isfinite(moved), moved, 0))
                if (found <= allowed).all():
                    break
    return allowed


def check_whole(
    model: ir.Model, original: Path, stock: Runner, feeds: Feeds, mask: str | None, before: Outcome, announce: Announce
) -> tuple[Comparison, float | None]:
    """Compares the outputs of the rewritten `model` with those that `stock` gave, and times the two.

    Also gives how far noise moves the stock outputs, where the tolerance alone was not enough.
    """
    with running(model, mask) as ours:
        announce("running the result")
        before = replace(before, outputs=at_real_tokens(before.outputs, feeds.get(mask or "")))
        first = {"before": before, "after": ours.run(feeds)}
        found = differences(first["after"].outputs, before.outputs)
        allowed = allowed_differences(original, feeds, mask, found)
        if (wrong := found > allowed).any():
            raise RuntimeError(
                f"the result was not written, since it differs from the original by {found[wrong].max():.1e}"
            )
        final = timed(
            {"before": partial(stock.run, feeds), "after": partial(ours.run, feeds)}, first, _ROUNDS, announce
        )
    noise = float(allowed[found.argmax()]) / _NOISE_MARGIN if found.max(initial=0) > tolerance_of(model) else None
    return Comparison(describe(feeds), *final.values()), noise

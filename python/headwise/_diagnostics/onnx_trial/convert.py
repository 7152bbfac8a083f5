"""Rewrites a file, and keeps the result only if it agrees with the original."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from ..._engine.runtime import get_num_threads
from ..._io.files import atomic_path
from ...onnxruntime._files import load, save, weights_path
from ...onnxruntime._rewrite import put_side_by_side
from .runner import Outcome, RunError, Runner, difference, timed
from .samples import Feeds

_ROUNDS = 3
_TOLERANCE = 1e-3


@dataclass
class Trial:
    feeds: Feeds
    before: Outcome
    after: Outcome
    difference: float
    #: In a quantized model, which says little through its outputs.
    block_difference: float | None = None


def is_quantized(model: ir.Model) -> bool:
    return any("Quantize" in node.op_type or node.op_type == "MatMulNBits" for node in model.graph.all_nodes())


def tolerance_for(model: ir.Model) -> float:
    """Rounding activations to 8 bits magnifies any difference: quantized MiniLM's outputs move by up to 0.2 with ONNX
    Runtime's own level of optimization."""
    return 0.5 if is_quantized(model) else _TOLERANCE


def _require(found: float, tolerance: float) -> float:
    if not found <= tolerance:
        raise RuntimeError(f"the result differs from the original by {found:.1e}, so it was not written")
    return found


def block_difference(original: Path, feeds: Feeds) -> float | None:
    """Of each block from ours on the same q, k and v. None if all are in subgraphs."""
    model = load(original)
    put_side_by_side(model)
    if not model.graph.outputs:
        return None
    with tempfile.TemporaryDirectory() as folder:
        save(model, Path(folder, "both.onnx"))
        with Runner(Path(folder, "both.onnx"), get_num_threads()) as runner:
            outputs = runner.run(feeds).outputs
    return difference(outputs[1::2], outputs[::2])


def _first_that_runs(runner: Runner, candidates: Sequence[Feeds]) -> tuple[Feeds, Outcome]:
    for feeds in candidates:
        try:
            return feeds, runner.run(feeds)
        except RunError as error:
            cause = error
    raise ValueError(
        f"the original model does not run on the sample inputs, so nothing can be checked: {cause}\n"
        "Pass inputs of your own with --inputs, or skip the check with --no-check"
    )


def _try(
    original: Path, rewritten: Path, candidates: Sequence[Feeds], tolerance: float, announce: Callable[[str], None]
) -> Trial:
    with Runner(original, get_num_threads()) as stock, Runner(rewritten, get_num_threads()) as ours:
        announce("running the original")
        feeds, before = _first_that_runs(stock, candidates)
        announce("running the result")
        after = ours.run(feeds)
        found = _require(difference(after.outputs, before.outputs), tolerance)
        final = timed({"before": stock, "after": ours}, feeds, {"before": before, "after": after}, _ROUNDS, announce)
    return Trial(feeds, final["before"], final["after"], found)


def write_checked(
    model: ir.Model, original: Path, path: Path, candidates: Sequence[Feeds], announce: Callable[[str], None]
) -> Trial | None:
    """With no candidates for its inputs, it is not checked."""
    with atomic_path(path) as temporary, tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        save(model, draft)
        trial = _try(original, draft, candidates, tolerance_for(model), announce) if candidates else None
        if trial is not None and is_quantized(model):
            announce("comparing block by block")
            trial.block_difference = block_difference(original, trial.feeds)
            _require(trial.block_difference or 0, _TOLERANCE)
        if weights_path(draft).exists():
            weights_path(draft).replace(weights_path(path))
        draft.replace(temporary)
    return trial

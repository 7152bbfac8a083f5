import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .._io.files import check_unnamed, check_writable
from ._output import Force, console, printable, require

if TYPE_CHECKING:
    from .._diagnostics.onnx_trial.convert import Trial
    from .._diagnostics.onnx_trial.samples import Feeds
    from ..onnxruntime._rewrite import Report

_NEVER_RAN = "the sample inputs never reach it, so it cannot be checked; try --inputs or --no-check"


@contextmanager
def _unwinding_on_termination() -> Iterator[None]:
    """SIGTERM would otherwise end the process at once, and leave the drafts with their copy of the weights."""
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _mode_for_copies(files: list[Path]) -> int:
    """Whoever may not read one of the originals may not read the result."""
    mode = 0o666
    for file in files:
        mode &= file.stat().st_mode | 0o622
    return mode if mode & 0o044 == 0o044 else mode & ~0o022


def _print_report(report: "Report") -> None:
    out = console()
    out.print(f"Rewrote {report.rewritten} of {report.rewritten + report.left.total()} attention blocks.")
    if report.present:
        out.print(f"  {report.present} ran on Headwise already.")
    for reason, count in report.left.items():
        out.print(printable(f"  Left {count}, since {reason}."))
    for reason, count in report.others.items():
        out.print(printable(f"  Left {count} Softmax that is not attention: {reason}."))


def _print_trial(trial: "Trial", feeds: "Feeds", block_difference: float) -> None:
    out = console()
    shapes = ", ".join(f"{name} {list(feed.shape)}" for name, feed in list(feeds.items())[:3])
    out.print(printable(f"On {shapes}, the outputs differ by {trial.difference:.1e}."))
    if trial.noise is not None:
        out.print(f"  The model is quantized, and rounding noise moves its own outputs by {trial.noise:.1e}.")
    out.print(f"  Each block alone differs by at most {block_difference:.1e}.")
    for name, outcome in (("Before", trial.before), ("After", trial.after)):
        out.print(f"  {name + ':':8}{outcome.seconds * 1e3:10.2f} ms, peak memory {outcome.peak_megabytes:,.0f} MB")
    out.print(f"  That is {trial.before.seconds / trial.after.seconds:.2f}× as fast.")


def onnx(
    model: Annotated[Path, typer.Argument(help="An .onnx file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .onnx file to write.")],
    length: Annotated[int | None, typer.Option(min=1, help="Of the sample inputs. 512 by default, or less.")] = None,
    inputs: Annotated[Path | None, typer.Option(help="An .npz file with inputs of your own, by name.")] = None,
    check: Annotated[bool, typer.Option(help="Compare the result with the original, and time both.")] = True,
    force: Force = False,
) -> None:
    """Put Headwise's operator in the place of an ONNX model's attention."""
    require("onnxruntime", "onnxruntime", "onnx_ir")
    from .._diagnostics.onnx_trial import convert, samples
    from .._diagnostics.onnx_trial.runner import Runner
    from .._engine.runtime import get_num_threads
    from ..onnxruntime import _files, library_path
    from ..onnxruntime._rewrite import rewrite
    from ..onnxruntime._weights import weight_files

    def announce(step: str) -> None:
        console(stderr=True).print(step, style="dim")

    message = _files.read(model)
    weights = weight_files(message)
    check_writable(output, model, inputs, *weights)
    if weights:
        check_unnamed(_files.weights_path(output), model, inputs, *weights, force=force)
    loaded = _files.editable(message)
    with _unwinding_on_termination():
        if check:
            candidates = [samples.read_feeds(inputs)] if inputs else samples.guesses(loaded, length)
            with Runner(model, get_num_threads()) as stock:
                announce("running the original")
                feeds, before = convert.first_that_runs(stock, candidates)
                announce("comparing block by block")
                block_difference, never_ran = convert.check_blocks(model, feeds)
                _print_report(rewrite(loaded, dict.fromkeys(never_ran, _NEVER_RAN)))
                trial = convert.check_whole(loaded, model, stock, feeds, before, announce)
            _print_trial(trial, feeds, block_difference)
        else:
            _print_report(rewrite(loaded))
        _files.save(loaded, output, _mode_for_copies([model, *weights]))
    print(printable(f"Wrote {output}. A session must register {library_path()}"))

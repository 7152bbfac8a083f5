from pathlib import Path
from typing import Annotated

import typer

from ._output import console, printable, require


def onnx(
    model: Annotated[Path, typer.Argument(help="An .onnx file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .onnx file to write.")],
    length: Annotated[int | None, typer.Option(min=1, help="Of the sample inputs. 512 by default, or less.")] = None,
    inputs: Annotated[Path | None, typer.Option(help="An .npz file with inputs of your own, by name.")] = None,
    check: Annotated[bool, typer.Option(help="Compare the result with the original, and time both.")] = True,
) -> None:
    """Put Headwise's operator in the place of an ONNX model's attention."""
    require("onnxruntime", "onnxruntime", "onnx_ir")
    from .._diagnostics.onnx_trial import samples
    from .._diagnostics.onnx_trial.convert import write_checked
    from ..onnxruntime import _files, library_path
    from ..onnxruntime._rewrite import rewrite

    out, progress = console(), console(stderr=True)
    loaded = _files.load(model)
    _files.check_destination(loaded, model, output)
    candidates = [] if not check else [samples.read_feeds(inputs)] if inputs else samples.guesses(loaded, length)
    report = rewrite(loaded)
    blocks = report.rewritten + report.left.total()
    out.print(f"Rewrote {report.rewritten} of {blocks} attention blocks.")
    if report.present:
        out.print(f"  {report.present} ran on Headwise already.")
    for reason, count in report.left.items():
        out.print(printable(f"  Left {count}, since {reason}."))
    for reason, count in report.others.items():
        out.print(printable(f"  Left {count} Softmax that is not attention: {reason}."))
    trial = write_checked(loaded, model, output, candidates, lambda step: progress.print(step, style="dim"))
    if trial is not None:
        shapes = ", ".join(f"{name} {list(feed.shape)}" for name, feed in list(trial.feeds.items())[:3])
        out.print(printable(f"On {shapes}, the outputs differ by {trial.difference:.1e}."))
        if trial.block_difference is not None:
            out.print(
                f"  Quantization magnifies that. Each block alone differs by at most {trial.block_difference:.1e}."
            )
        for name, outcome in (("Before", trial.before), ("After", trial.after)):
            out.print(f"  {name + ':':8}{outcome.seconds * 1e3:10.2f} ms, peak memory {outcome.peak_megabytes:,.0f} MB")
        out.print(f"  That is {trial.before.seconds / trial.after.seconds:.2f}× as fast.")
    print(printable(f"Wrote {output}. A session must register {library_path()}"))

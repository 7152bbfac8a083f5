from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .._io.files import check_unnamed, check_writable
from ._compare import print_comparisons
from ._output import Force, announce, console, printable, require, unwinding_on_termination

if TYPE_CHECKING:
    from ..onnxruntime._rewrite import Report

_NEVER_RAN = "the sample inputs never reach it, so it cannot be checked; try --inputs or --no-check"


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
    if report.is_unpadded:
        out.print("It does no work on padding.")
    elif report.padding_reason:
        out.print(printable(f"It keeps its padding, since {report.padding_reason}."))


def onnx(
    model: Annotated[Path, typer.Argument(help="The .onnx file to convert.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .onnx file to write.")],
    length: Annotated[
        int | None,
        typer.Option(
            min=1, help="The tokens in each sample input. The default is 512, or fewer if the model needs that."
        ),
    ] = None,
    inputs: Annotated[
        Path | None, typer.Option(help="An .npz file with your own sample inputs, each under its name in the model.")
    ] = None,
    unpad: Annotated[bool, typer.Option("--unpad", help="Also make the model skip padding tokens.")] = False,
    check: Annotated[
        bool, typer.Option(help="Run both models on sample inputs, and compare their results and speed.")
    ] = True,
    force: Force = False,
) -> None:
    """Write a copy of an ONNX model whose attention runs on Headwise."""
    require("onnxruntime", "onnxruntime", "onnx_ir")
    from .._diagnostics.onnx_trial import convert, samples
    from .._diagnostics.onnx_trial.sessions import file_runner
    from ..onnxruntime import _files, library_path
    from ..onnxruntime._rewrite import rewrite
    from ..onnxruntime._weights import weight_files

    message = _files.read(model)
    weights = weight_files(message)
    check_writable(output, model, inputs, *weights)
    if weights:
        check_unnamed(_files.weights_path(output), model, inputs, *weights, force=force)
    loaded = _files.editable(message)
    with unwinding_on_termination():
        if check:
            candidates = [samples.read_feeds(inputs)] if inputs else samples.guesses(loaded, length)
            with file_runner(model) as stock:
                announce("running the original")
                feeds, before = convert.first_that_runs(stock, candidates)
                announce("comparing block by block")
                block_difference, never_ran = convert.check_blocks(model, feeds, convert.tolerance_of(loaded))
                _print_report(report := rewrite(loaded, dict.fromkeys(never_ran, _NEVER_RAN), unpad=unpad))
                mask = samples.mask_name(loaded) if report.is_unpadded else None
                found, noise = convert.check_whole(loaded, model, stock, feeds, mask, before, announce)
            print_comparisons([found])
            print(f"Each block alone differs by at most {block_difference:.1e}.")
            if noise is not None:
                print(f"The model is quantized, and rounding noise moves its own outputs by {noise:.1e}.")
        else:
            _print_report(rewrite(loaded, unpad=unpad))
        _files.save(loaded, output, _mode_for_copies([model, *weights]))
    print(printable(f"Wrote {output}. A session must register {library_path()}"))

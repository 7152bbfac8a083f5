import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.table import Table

from ._models import is_gguf
from ._output import announce, console, printable, require, unwinding_on_termination

if TYPE_CHECKING:
    from .._diagnostics.compare.comparison import Comparison
    from .._diagnostics.compare.texts import Texts
    from .._diagnostics.compare.verdict import Verdict

#: Where a folder or a repository on the hub keeps its main export.
_EXPORTS = ("onnx/model.onnx", "model.onnx")


def print_comparisons(comparisons: Sequence["Comparison"]) -> None:
    table = Table("", "Without", "With Headwise", "Gain", "Difference", box=box.SIMPLE_HEAD)

    def add_times(name: str, stock: float, ours: float, *rest: str) -> None:
        times = (f"{x:,.2f} s" if x >= 1 else f"{x * 1e3:.3g} ms" for x in (stock, ours))
        table.add_row(printable(name), *times, f"{stock / ours:.2f}×", *rest)

    for found in comparisons:
        stock, ours = found.stock, found.ours
        add_times(found.task, stock.seconds, ours.seconds, f"{found.difference:.1e}")
        for stage, seconds in stock.stages.items():
            add_times(f"  {stage}", seconds, ours.stages[stage])
        if stock.peak_megabytes and ours.peak_megabytes:
            sizes = (stock.peak_megabytes, ours.peak_megabytes)
            table.add_row("  peak memory", *(f"{size:,.0f} MB" for size in sizes), f"{sizes[0] / sizes[1]:.2f}×")
    console().print(table)


def _model_in(folder: Path) -> Path:
    """The folder itself, if it is one for transformers."""
    if any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin")):
        return folder
    exports = [file for name in _EXPORTS if (file := folder / name).is_file()]
    files = exports[:1] or sorted(file for kind in ("*.onnx", "onnx/*.onnx", "*.gguf") for file in folder.glob(kind))
    if len(files) != 1:
        found = f"several models; name one, such as {files[0]}" if files else "no .safetensors, .onnx or .gguf file"
        raise ValueError(f"{folder} holds {found}")
    return files[0]


def _export_on_hub(name: str) -> Path | None:
    """Its tokenizer and its external weights are fetched too."""
    from huggingface_hub import hf_hub_download

    def fetch(file: str) -> str | None:
        try:
            return str(hf_hub_download(name, file))
        except Exception:  # The hub's HTTP clients raise several unrelated types.
            return None

    for export in _EXPORTS:
        if path := fetch(export):
            for other in ("tokenizer.json", f"{export}_data"):
                fetch(other)
            return Path(path)
    return None


def _verdict_on(model: str, texts: "Texts", rounds: int) -> "Verdict":
    path = _model_in(Path(model)) if Path(model).is_dir() else Path(model)
    is_on_hub = not path.exists()
    if is_on_hub and (path.suffix.lower() in (".onnx", ".gguf") or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model)):
        advice = f". For an Ollama model, name the file that `ollama show --modelfile {model}` prints after FROM"
        raise FileNotFoundError(f"there is no file or folder {model}{advice if ':' in path.name else ''}")
    if is_gguf(str(path)):
        from .._diagnostics.compare.gguf_model import compare_gguf

        return compare_gguf(path, texts, rounds, announce)
    if path.is_file():
        if path.suffix.lower() != ".onnx":
            raise ValueError(f"{model} is not an .onnx or .gguf file. For transformers, name the model's folder")
        require("onnxruntime", "onnxruntime", "onnx_ir")
        from .._diagnostics.compare.onnx_model import compare_onnx

        return compare_onnx(path, texts, rounds, announce)
    announce(f"loading {model}")
    try:
        require("transformers", "torch", "transformers")
        from .._diagnostics.compare.transformers_model import compare_transformers

        return compare_transformers(model, texts, rounds, announce)
    except (RuntimeError, ValueError):
        # It may be published only for ONNX Runtime, or only that may be installed.
        if not (is_on_hub and find_spec("huggingface_hub") and (export := _export_on_hub(model))):
            raise
    announce(f"transformers cannot run it here, so taking its {export.name}")
    return _verdict_on(str(export), texts, rounds)


def compare(
    model: Annotated[str, typer.Argument(help="A name on the Hugging Face hub, a folder, or an .onnx or .gguf file.")],
    texts: Annotated[
        Path | None,
        typer.Option(
            help="A file of your own texts, one on each line. A model that generates text reads them as one prompt."
        ),
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(help="The encoding of --texts if it is not Unicode, such as cp1252.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Time the job at most this many times. The median is shown.")] = 5,
) -> None:
    """Run a model with and without Headwise, and say what you gain and how to switch."""
    from .._diagnostics.compare.texts import read_texts

    with unwinding_on_termination():
        verdict = _verdict_on(model, read_texts(texts, encoding), rounds)
    found, out = verdict.comparison, console()
    print_comparisons([found])
    for reason in found.ours.fallbacks:
        out.print(printable(f"Stayed with the host: {reason}"))
    if not found.ours.fallbacks:
        out.print("Nothing stayed with the host." if found.ours.is_served else "No attention reached Headwise.")
    if not verdict.agrees:
        raise RuntimeError("the results differ by more than rounding, so do not switch; please report this")
    if verdict.bits < 32:
        out.print(f"The model rounds to {verdict.bits} bits, which magnifies the least difference.")
    if verdict.gains:
        print(printable(f"To switch:\n\n{verdict.lines}\n"))
    else:
        out.print(
            "There is nothing to gain on this job. Headwise gains on long texts, and on batches of mixed lengths."
        )
    if texts is None:
        out.print("The gain depends on the lengths of your texts. To measure it on them, pass --texts FILE.")

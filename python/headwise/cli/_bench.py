from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from .._engine.scalars import check_choice
from ._output import AsJson, announce, check_figure_path, console, print_json, require

_TYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp64": "float64"}
_OWN = "Your own shape"


def bench(
    tables: Annotated[
        list[str] | None,
        typer.Argument(
            help="Tables to run, such as prefill, decode or hard. These run only if named: models, models-memory, "
            "pruning, ggml, llama, onnx and onnx-long."
        ),
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="<str>",
            help="BATCH,HEADS,LENGTH,HEAD_SIZE, such as 1,12,2048,64. Write 32/8 for 32 heads on 8 key heads, "
            "and 1x4096 for 1 query on 4,096 keys.",
            rich_help_panel=_OWN,
        ),
    ] = None,
    causal: Annotated[bool, typer.Option("--causal", help="Use a causal mask.", rich_help_panel=_OWN)] = False,
    window: Annotated[
        int | None, typer.Option(min=1, help="Use a causal sliding window of this many keys.", rich_help_panel=_OWN)
    ] = None,
    dtype: Annotated[str, typer.Option(help="fp32, bf16, fp16 or fp64.", rich_help_panel=_OWN)] = "fp32",
    backward: Annotated[
        bool, typer.Option("--backward", help="Time the backward pass too.", rich_help_panel=_OWN)
    ] = False,
    dropout: Annotated[float, typer.Option(min=0, max=0.99, help="The dropout rate.", rich_help_panel=_OWN)] = 0.0,
    model: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="For llama: a GGUF model of your own.")
    ] = None,
    depth: Annotated[
        list[int] | None,
        typer.Option(
            min=1,
            max=1 << 20,
            metavar="<int>",
            help="For llama: the tokens that are already in the cache. 128, 2048 and 8192 by default.",
        ),
    ] = None,
    ggml: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="Compare with this libggml.so instead of llama-cpp-python's."),
    ] = None,
    kind: Annotated[
        list[str] | None,
        typer.Option(
            metavar="<str>",
            help="For ggml: the cache's type, such as float16 or q8_0. By default, every type has at least one row.",
        ),
    ] = None,
    device: Annotated[str, typer.Option(help="cpu, or cuda for the GPU tables.")] = "cpu",
    threads: Annotated[int | None, typer.Option(min=1, help="How many threads each library uses.")] = None,
    rounds: Annotated[
        int, typer.Option(min=1, help="How many times to time each row. Slow rows get fewer, and noisy ones more.")
    ] = 9,
    as_json: AsJson = False,
    plot: Annotated[Path | None, typer.Option(help="Draw the ratios to this .png, .svg or .pdf file.")] = None,
) -> None:
    """Time Headwise against PyTorch and the other libraries that are installed."""
    from .._diagnostics.bench import quantized, render, shapes, suite
    from .._diagnostics.bench.workload import Settings

    check_choice("--device", device, ("cpu", "cuda"))
    known = suite.TABLES if device == "cpu" else suite.GPU_TABLES
    for name in tables or []:
        if name not in known:
            raise ValueError(f"there is no table {name!r}; expected any of {', '.join(known)}")
        if extra := known[name].extra:
            require(extra, *known[name].packages)
    if _TYPES.get(dtype, dtype) not in _TYPES.values():
        raise ValueError(f"--dtype is {dtype!r}; expected one of {', '.join(_TYPES)}")
    if not shape and (causal or window or backward or dropout or dtype != "fp32"):
        raise ValueError("--causal, --window, --dtype, --backward and --dropout describe a --shape, and none was given")
    if "llama" in (tables or []):
        require("llama", *([] if model else ["gguf"]))
    elif model or depth:
        raise ValueError("--model and --depth are for the table llama, which was not named")
    if ggml and (device != "cpu" or "llama" in (tables or [])):
        raise ValueError("--ggml is a peer on the CPU, and not for the table llama, which runs llama-cpp-python's own")
    if "ggml" in (tables or []):
        require("llama", *([] if ggml else ["llama_cpp"]))
    elif kind:
        raise ValueError("--kind is for the table ggml, which was not named")
    for name in kind or []:
        if name not in quantized.CACHE_TYPES:
            raise ValueError(f"--kind is {name!r}; expected one of {', '.join(quantized.CACHE_TYPES)}")
    if plot is not None:
        check_figure_path(plot, model)
    own = [
        replace(
            shapes.parse_shape(text),
            causal=causal or bool(window),
            window=window,
            dtype=_TYPES.get(dtype, dtype),
            backward=backward,
            dropout=dropout,
            device=device,
        )
        for text in shape or []
    ]
    out = console()

    def show(name: str, table: dict[str, Any]) -> None:
        if not as_json:
            out.print(render.as_table(name, table))

    if device == "cuda":
        require("torch", "torch")
    chosen = tables or ([] if own else [name for name, table in known.items() if not table.extra])
    settings = Settings(
        rounds, lambda step: announce(f"timing {step}"), own, device, threads, model, depth or (), ggml, kind or ()
    )
    report = suite.run_suite(chosen, settings, show)
    if as_json:
        print_json(report)
    else:
        out.print(render.hardware(report))
        limits = "FMA peak {fma_gflops:.0f} GFLOP/s, read" if device == "cpu" else "A copy moves"
        out.print((limits + " {read_gb_per_second:.0f} GB/s").format(**report["machine"]))
        peers = ", ".join(f"{name} {version}" for name, version in report["peers"].items())
        out.print(f"Peers: {peers or 'none installed'}")
    if plot is not None:
        render.write_plot(report, plot)
    if errors := [f"{name}: {table['error']}" for name, table in report["tables"].items() if table["error"]]:
        raise RuntimeError("\n".join(errors))

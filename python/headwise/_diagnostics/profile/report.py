"""What `profile` found, and its text."""

from dataclasses import dataclass, field

#: The shapes that took the most time are listed, and timed against PyTorch.
MOST_SHAPES = 12


@dataclass
class Shape:
    #: As `headwise bench --shape` takes it.
    shape: str
    #: The type and the options.
    kind: str
    calls: int = 0
    backward_calls: int = 0
    seconds: float = 0.0
    #: PyTorch's time over Headwise's, or None if it was not measured.
    speedup: float | None = None


@dataclass
class Profile:
    seconds: float = 0.0
    attention_seconds: float = 0.0
    #: By time, from the most.
    shapes: list[Shape] = field(default_factory=list)
    #: For each reason, the calls.
    fallbacks: dict[str, int] = field(default_factory=dict)
    #: Of the keys that attention was given, those that no query may see.
    padding_share: float = 0.0
    #: Of the same keys, the padding that an unpadded ONNX Runtime session left out.
    skipped_share: float = 0.0

    @property
    def attention_share(self) -> float:
        return self.attention_seconds / self.seconds if self.seconds else 0.0

    def __str__(self) -> str:
        if not self.shapes and not self.fallbacks:
            return f"No attention ran on the CPU through PyTorch's function or Headwise in {self.seconds:.3g} s."
        lines = [f"Attention took {self.attention_share:.1%} of {self.seconds:.3g} s."]
        if self.shapes:
            lines.append(self._table())
        if measured := [(x.seconds, x.speedup) for x in self.shapes if x.speedup is not None]:
            saved = sum(seconds * (speedup - 1) for seconds, speedup in measured)
            lines.append(f"By those ratios, the whole is {1 + saved / self.seconds:.2f}× as fast as on PyTorch alone.")
        lines += [f"Fell back {count:,} times: {reason}." for reason, count in self.fallbacks.items()]
        if not self.fallbacks:
            lines.append("Nothing fell back.")
        advice = " In a transformers model, headwise.transformers.unpad skips it."
        if any(x.kind.startswith("ONNX Runtime") for x in self.shapes):
            lines.append("To time an ONNX model against the stock session, run `headwise compare`.")
            advice = " In ONNX Runtime, unpad=True or `headwise exec --unpad` skips it."
        advice *= self.padding_share - self.skipped_share > 0.1
        if self.skipped_share:
            advice = f" Headwise skipped {self.skipped_share / self.padding_share:.0%} of it.{advice}"
        return "\n".join([*lines, f"Padding was {self.padding_share:.0%} of the tokens.{advice}"])

    def _table(self) -> str:
        # Here, since `import headwise` loads this module.
        from rich import box
        from rich.console import Console
        from rich.table import Table

        table = Table("Shape", "", "Calls", "Backward", "ms", "Against PyTorch", box=box.SIMPLE_HEAD)
        rows, rest = self.shapes[:MOST_SHAPES], self.shapes[MOST_SHAPES:]
        if rest:
            calls, backward_calls = sum(x.calls for x in rest), sum(x.backward_calls for x in rest)
            rows.append(Shape(f"{len(rest):,} more", "", calls, backward_calls, sum(x.seconds for x in rest)))
        for x in rows:
            speedup = "" if x.speedup is None else f"{x.speedup:.2f}×"
            table.add_row(x.shape, x.kind, f"{x.calls:,}", f"{x.backward_calls:,}", f"{x.seconds * 1e3:,.1f}", speedup)
        console = Console(width=120, color_system=None, force_jupyter=False)
        with console.capture() as text:
            console.print(table)
        return "\n".join(line.rstrip() for line in text.get().splitlines())

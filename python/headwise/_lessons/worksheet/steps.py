"""The steps of the calculation: what each says, where it lies, and the formula of each cell."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xlsxwriter.utility import xl_rowcol_to_cell

from .example import Example, Matrix, compute

#: Column A explains, and column B holds the rows' labels.
FIRST_COLUMN = 2
#: The rows that a step's sentence takes, beside its numbers.
SENTENCE_ROWS = 3
_INTRODUCTION_ROWS = 5
#: Up to this many terms, a sum of products is written out, so that a click colours each factor.
_MOST_WRITTEN_TERMS = 8
_SUBSCRIPTS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")
HIDDEN = "−∞"

Formula = Callable[[int, int], str]


@dataclass
class Step:
    #: What `exercise` calls it.
    kind: str
    title: str
    equation: str
    sentence: str
    values: Matrix
    rows: Sequence[str]
    columns: Sequence[str]
    #: None for constants.
    formula: Formula | None = None
    #: Its named range.
    name: str = ""
    #: The head that it belongs to, or that each of its columns does.
    head: int | None = None
    column_heads: Sequence[int] = ()
    #: The row of its first number, from 0. Its title is two rows above.
    top: int = 0

    @property
    def bottom(self) -> int:
        return self.top + max(len(self.rows), SENTENCE_ROWS)

    def cell(self, row: int, column: int, fixed: str = "") -> str:
        """`fixed` is "row", "column" or both, so that a formula can be filled across and down."""
        return str(xl_rowcol_to_cell(self.top + row, FIRST_COLUMN + column, "row" in fixed, "column" in fixed))

    def across(self, row: int, columns: range | None = None, fixed: str = "column") -> list[str]:
        return [self.cell(row, column, fixed) for column in columns or range(len(self.columns))]

    def down(self, column: int) -> list[str]:
        return [self.cell(row, column, "row") for row in range(len(self.rows))]


def _span(cells: list[str]) -> str:
    return f"{cells[0]}:{cells[-1]}"


def _written_out(left: list[str], right: list[str]) -> str:
    return "+".join(f"{a}*{b}" for a, b in zip(left, right, strict=True))


def _row_times_column(left: Step, right: Step, row: int, column: int) -> str:
    terms = len(right.rows)
    if terms <= _MOST_WRITTEN_TERMS:
        return _written_out(left.across(row), right.down(column))
    across = left.across(row, range(0, terms, terms - 1))
    down = [right.cell(end, column, "row") for end in (0, terms - 1)]
    # SUMPRODUCT makes a plain number of MMULT's 1 × 1 array, so that no program treats it as an array formula.
    # Excel's MMULT refuses a cleared cell, which +0 turns into 0.
    return f"SUMPRODUCT(MMULT({_span(across)}+0,{_span(down)}+0))"


def _features(count: int) -> list[str]:
    return [str(number + 1) for number in range(count)]


class Calculation:
    def __init__(self, example: Example) -> None:
        self.steps: list[Step] = []
        self._example, self._values = example, compute(example)
        self._key_size = self._values["Q"].shape[1] // example.heads
        self._value_size = self._values["V"].shape[1] // example.kv_heads

        x = self._add_tokens("Input", "X", "Each row is one token, as a list of numbers.")
        context = x
        if example.context is not None:
            context = self._add_tokens("Context", "C", "These are the tokens that the input looks at.")
        self._add_weights()
        q = self._project("Q", "Queries", x, "A query says what a token is looking for.")
        k = self._project("K", "Keys", context, "A key says what a token can be found by.")
        v = self._project("V", "Values", context, "A value is what a token passes on to those that look at it.")
        if example.rope:
            q, k = self._rotate("Q", q), self._rotate("K", k)
        self._finish([self._add_head(head, q, k, v) for head in range(example.heads)])

    def _add(self, step: Step) -> Step:
        step.top = (self.steps[-1].bottom + 1 if self.steps else _INTRODUCTION_ROWS) + 2
        self.steps.append(step)
        return step

    def _add_tokens(self, name: str, letter: str, sentence: str) -> Step:
        tokens = self._example.input if name == "Input" else self._example.keys
        columns = _features(tokens.matrix.shape[1])
        return self._add(Step("input", name, letter, sentence, tokens.matrix, tokens.labels, columns, name=name))

    def _head_columns(self, letter: str) -> tuple[list[str], list[int]]:
        """The headings of Q, K, V or the joined heads, and the first head that reads each column."""
        example, size = self._example, self._key_size if letter in "QK" else self._value_size
        group = example.heads // example.kv_heads if letter in "KV" else 1
        heads = [head for head in range(0, example.heads, group) for _ in range(size)]
        return [f"head {head + 1}" if group == 1 else f"heads {head + 1}–{head + group}" for head in heads], heads

    def _add_weights(self) -> None:
        self._weights: dict[str, Step] = {}
        purposes = {"Q": "a token into its query", "K": "a token into its key", "V": "a token into its value"}
        for letter, noun in zip("QKVO", ("Query", "Key", "Value", "Output"), strict=True):
            count = self._example.weights[f"W_{letter}"].shape[1]
            columns, heads = (_features(count), []) if letter == "O" else self._head_columns(letter)
            learned = f"Learned numbers that turn {purposes.get(letter, 'the joined heads into the output')}."
            for name, title, sentence in (
                (f"W_{letter}", f"{noun} weights", learned),
                (f"b_{letter}", f"{noun} bias", "Learned numbers that are added to every row of the product."),
            ):
                if (values := self._example.weights.get(name)) is not None:
                    step = Step("input", title, name, sentence, values, _features(len(values)), columns, name=name)
                    step.column_heads = heads
                    self._weights[name] = self._add(step)

    def _project(self, letter: str, title: str, source: Step, sentence: str) -> Step:
        weight, bias = self._weights[f"W_{letter}"], self._weights.get(f"b_{letter}")

        def formula(row: int, column: int) -> str:
            return _row_times_column(source, weight, row, column) + (f"+{bias.cell(0, column, 'row')}" if bias else "")

        name = "Output" if letter == "O" else letter
        equation = f"{name} = {source.equation.partition(' =')[0]} · W_{letter}" + (f" + b_{letter}" if bias else "")
        kind = "output" if letter == "O" else letter
        step = Step(kind.lower(), title, equation, sentence, self._values[kind], source.rows, weight.columns, formula)
        step.column_heads = weight.column_heads
        return self._add(step)

    def _rotate(self, letter: str, source: Step) -> Step:
        size = self._key_size
        half = size // 2

        def formula(row: int, column: int) -> str:
            place = column % size
            angle = f"{row}/10000^({place % half}/{half})"
            sign, partner = ("-", column + half) if place < half else ("+", column - half)
            return f"{source.cell(row, column)}*COS({angle}){sign}{source.cell(row, partner)}*SIN({angle})"

        sentence = "Pairs of a head's numbers turn by an angle that grows with the token's position."
        title, equation = f"{source.title} with rotary positions", f"{letter} ← rotate({letter}, position)"
        values = self._values[f"rotated {letter}"]
        step = Step("rotation", title, equation, sentence, values, source.rows, source.columns, formula)
        step.column_heads = source.column_heads
        return self._add(step)

    def _add_head(self, head: int, q: Step, k: Step, v: Step) -> Step:
        example, size = self._example, self._key_size
        shared = head // (example.heads // example.kv_heads)
        own, group = (str(number + 1).translate(_SUBSCRIPTS) for number in (head, shared))

        def add(kind: str, title: str, equation: str, sentence: str, formula: Formula, *columns: str) -> Step:
            step = Step(kind, f"Head {head + 1}: {title}", equation, sentence, self._values[kind][head], q.rows, k.rows)
            step.columns, step.formula, step.head = columns or k.rows, formula, head
            return self._add(step)

        def score(row: int, column: int) -> str:
            stride = 1 if size <= _MOST_WRITTEN_TERMS else size - 1
            query = q.across(row, range(head * size, (head + 1) * size, stride))
            key = k.across(column, range(shared * size, (shared + 1) * size, stride), "row and column")
            return _written_out(query, key) if stride == 1 else f"SUMPRODUCT({_span(query)},{_span(key)})"

        def whole_row(step: Step, row: int) -> str:
            return _span([step.cell(row, 0), step.cell(row, len(step.columns) - 1)])

        scores = add(
            "scores", "scores", f"S = Q{own} · K{group}ᵀ",
            "A score is large when the row's query points the same way as the column's key.", score,
        )  # fmt: skip
        logits = scaled = add(
            "scaled", "scaled scores", f"Z = S / √d_k = S / √{size} ≈ S / {math.sqrt(size):.3f}",
            "Longer vectors give larger scores, so we divide to keep the softmax gentle.",
            lambda row, column: f"{scores.cell(row, column)}/SQRT({size})",
        )  # fmt: skip
        is_masked = not example.visible.all()
        if is_masked:
            logits = add(
                "mask", "mask", f"Z ← {HIDDEN} where the key is hidden",
                "A key that the token must not see is set to minus infinity, so it will get no weight.",
                lambda row, column: scaled.cell(row, column) if example.visible[row, column] else f'"{HIDDEN}"',
            )  # fmt: skip
        maximum = add(
            "maximum", "softmax, the maximum", "m = the largest Z of the row",
            "Subtracting this changes no weight, and keeps the exponentials from overflowing.",
            lambda row, _: f"MAX({whole_row(logits, row)})", "m",
        )  # fmt: skip

        def exponential(row: int, column: int) -> str:
            power = f"EXP({logits.cell(row, column)}-{maximum.cell(row, 0, 'column')})"
            return f"IF(ISNUMBER({logits.cell(row, column)}),{power},0)" if is_masked else power

        powers = add(
            "exponentials", "softmax, the exponentials", "E = exp(Z − m)",
            "Each score becomes a number from 0 to 1, and the best of its row becomes 1.", exponential,
        )  # fmt: skip
        total = add(
            "sum", "softmax, the sum", "s = the sum of the row of E", "This is what each row is divided by.",
            lambda row, _: f"SUM({whole_row(powers, row)})", "s",
        )  # fmt: skip
        sees = [row.any() for row in example.visible]
        weights = add(
            "weights", "softmax, the weights", "A = E / s",
            "Each row now adds up to 1, and says how much its token attends to each column's.",
            lambda row, column: f"{powers.cell(row, column)}/{total.cell(row, 0, 'column')}" if sees[row] else "0",
        )  # fmt: skip
        return add(
            "heads", "weighted sum", f"H{own} = A · V{group}",
            "Each token takes an average of the values, by its own weights.",
            lambda row, column: _row_times_column(weights, v, row, shared * self._value_size + column),
            *_features(self._value_size),
        )  # fmt: skip

    def _finish(self, heads: list[Step]) -> None:
        size, (columns, owners) = self._value_size, self._head_columns("O")
        sentence = "The heads' results are put side by side."
        joined = Step(
            "concatenation", "Concatenation", "H = [H₁ H₂ …]" if heads[1:] else "H = H₁", sentence,
            self._values["concatenation"], heads[0].rows, columns,
            lambda row, column: heads[column // size].cell(row, column % size), column_heads=owners,
        )  # fmt: skip
        sentence = "One more product mixes what the heads found, into a new row for each token."
        self._project("O", "Output", self._add(joined), sentence).name = "Output"

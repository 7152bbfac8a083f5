"""The columns of a table of text: with a label, with a target text, or alone."""

from ..._io.tables import Table
from .header import LABEL_NAMES, TAG_NAMES, TEXT_NAMES, WORD_NAMES, column_name, first_named
from .labels import are_labels
from .layout import Layout, Roles
from .spec import DataSpec


def _check_widths(table: Table) -> None:
    """Without a header, an unquoted delimiter in a text shows only as a longer row."""
    lengths, usual = table.row_lengths()
    for row, length in zip(table.rows, lengths, strict=True):
        if length > usual:
            raise table.error(row, f"it has more cells than the other rows{table.quoting_hint}")


def as_named(layout: Layout, spec: DataSpec, columns: list[int], labels: list[int], training: bool) -> Roles:
    """The text, and then its label or target."""
    columns = columns + labels
    arrays = [slot.name for slot in spec.inputs] + (["y"] if spec.task in ("whole", "each_token") else [])
    if not (len(spec.inputs) if training else 1) <= len(columns) <= len(arrays):
        wanted = {"causal": "one of text", "encoder_decoder": "a text and its target"}.get(
            spec.task, "a text and its label"
        )
        raise ValueError(
            f"{layout.table.path} has {layout.listing(columns)}; expected {wanted}, which --columns can name"
        )
    return {array: [column] for array, column in zip(arrays, columns, strict=False)}


def guessed(layout: Layout, spec: DataSpec, columns: list[int], labels: list[int], training: bool) -> Roles:
    table, names = layout.table, layout.names or [""] * layout.table.width
    if table.header is None and (table.width > 2 or table.short_rows()):
        _check_widths(table)
    own = [column_name(slot.name) for slot in spec.inputs]
    columns = [column for column in columns if not (names[column] == "id" or names[column].endswith("_id"))] or columns
    texts = [column for column in columns if names[column] in TEXT_NAMES or names[column] == own[0]]
    if spec.task == "causal":
        return as_named(layout, spec, texts or columns, [], training)
    if spec.task == "each_token":
        texts = first_named(WORD_NAMES, names, columns) or texts
        labels = labels or first_named(TAG_NAMES, names, columns)
        if columns == labels:
            raise ValueError(f"{table.path} has no column but the tags")
    if not labels and len(columns) > 1:
        labels = [column for column in columns if names[column] in LABEL_NAMES or names[column] in own[1:]]
        labels = labels if len(labels) == 1 else []
    others = [column for column in columns if column not in labels]
    texts = [column for column in texts if column in others]
    if len(texts) != 1:
        if len(others) + len(labels) > 2:
            found = layout.listing(range(table.width))
            raise ValueError(
                f"{table.path} has {found}; name the ones to use with --columns, or call them text and label"
            )
        texts = [others[0] if spec.task != "whole" else max(others, key=lambda x: _variety(table, x))]
    others.remove(texts[0])
    if not labels and len(others) == 1:
        is_needed = training or spec.task == "encoder_decoder"
        labels = others if is_needed or are_labels(set(table.column(others[0])) - {""}, spec) else []
    return as_named(layout, spec, texts, labels, training)


def _variety(table: Table, column: int) -> int:
    return sum(map(len, set(table.column(column))))

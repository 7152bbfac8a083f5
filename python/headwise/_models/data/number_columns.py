"""The columns of a table of token ids or other numbers: one for each number, or one for each array."""

import re
from collections import Counter

from .header import LABEL_NAMES, column_name, holds_numbers, stem
from .layout import Layout, Roles
from .spec import DataSpec

#: Unlike a rating or a score, these are never an input.
_SURE_LABELS = frozenset(("y", "label", "labels", "class", "target"))


def _misfit(layout: Layout, spec: DataSpec, columns: list[int]) -> ValueError:
    sizes = [1 if layout.is_packed else slot.size for slot in (*spec.inputs, spec.labels)]
    wanted = [f"{size or 'any number'} for {name}" for name, size in zip(spec.names, sizes, strict=True)]
    return ValueError(
        f"{layout.table.path} has {layout.listing(sorted(columns))}, and {spec.network} takes {', '.join(wanted)}; "
        f"{'pick them with --columns' if layout.names else 'a header would let --columns pick them'}, the label last"
    )


def _check_lengths(layout: Layout, unlabelled_length: int | None) -> None:
    """With no header, a row that lacks a cell has shifted the others. One whose label is blank lacks none."""
    table = layout.table
    lengths, _ = table.row_lengths()
    short = table.short_rows()
    lengths = [
        table.width if length == unlabelled_length and row.number not in short else length
        for row, length in zip(table.rows, lengths, strict=True)
    ]
    usual = Counter(lengths).most_common(1)[0][0]
    for row, length in zip(table.rows, lengths, strict=True):
        if length != usual:
            raise table.error(row, f"it has {length} cells; expected {usual}")


def _with_a_free_length(layout: Layout, spec: DataSpec, columns: list[int], has_label: bool, training: bool) -> Roles:
    is_sequence = len(spec.output_shape) > 1
    if len(spec.inputs) > 1 or (is_sequence and training and not has_label):
        raise ValueError(
            f"{layout.table.path}: the network leaves a length free, so nothing tells where an array ends. Give each "
            f"of {', '.join(spec.names)} one column, with spaces between its numbers"
        )
    is_named = not layout.names or layout.names[columns[-1]] in LABEL_NAMES | set(
        map(column_name, spec.columns.get("y", []))
    )
    if has_label or is_sequence or len(columns) == 1 or not (training or is_named):
        return {spec.names[0]: columns}
    return {spec.names[0]: columns[:-1], "y": columns[-1:]}


def _in_order(layout: Layout, spec: DataSpec, columns: list[int], labels: list[int], training: bool) -> Roles:
    """Each input takes what it needs, and the rest are labels."""
    sizes = [1 if layout.is_packed else slot.size for slot in spec.inputs]
    given = {"y": labels} if labels else {}
    if spec.is_language_model and not (labels or layout.is_packed) and sizes[0] in (None, len(columns) - 1):
        return {spec.names[0]: columns}
    if None in sizes:
        return _with_a_free_length(layout, spec, columns, bool(labels), training) | given
    if not layout.names and not layout.is_packed:
        _check_lengths(layout, None if training else sum(size or 0 for size in sizes))
    roles, start = {}, 0
    for slot, size in zip(spec.inputs, sizes, strict=True):
        roles[slot.name], start = columns[start : start + (size or 0)], start + (size or 0)
    most_labels = 0 if labels else 1 if layout.is_packed else spec.labels.size or len(columns)
    if not start + (training and not labels and not spec.is_language_model) <= len(columns) <= start + most_labels:
        raise _misfit(layout, spec, columns + labels)
    return roles | ({"y": columns[start:]} if columns[start:] else given)


def as_named(layout: Layout, spec: DataSpec, columns: list[int], labels: list[int], training: bool) -> Roles:
    # Lists of one id do not look like lists.
    is_short = any(slot.name in spec.masked and (slot.size or len(columns) + 1) > len(columns) for slot in spec.inputs)
    layout.is_packed |= is_short and len(columns) + len(labels) <= len(spec.names)
    return _in_order(layout, spec, columns, labels, training)


def _by_their_numbers(columns: list[int], names: list[str]) -> list[int]:
    """Columns t1, t2 and so on go by their numbers, wherever they stand."""
    numbers = [re.search(r"\d{1,9}$", names[column]) for column in columns]
    if not all(numbers) or len({stem(names[column]) for column in columns}) > 1:
        return columns
    return [column for _, column in sorted(zip((int(number[0]) for number in numbers if number), columns, strict=True))]


def _by_name(names: list[str], spec: DataSpec, columns: list[int], labels: list[int]) -> Roles:
    """Columns that name no array belong to the first input, unless some do name it."""
    own = {column_name(name): name for name in spec.names[: -1 if labels else None]}
    if not labels:
        sure = any(stem(names[column]) in _SURE_LABELS - own.keys() | {"y"} for column in columns)
        own = dict.fromkeys(_SURE_LABELS if sure else LABEL_NAMES, "y") | own
    groups: Roles = {}
    for column in columns:
        groups.setdefault(own.get(names[column]) or own.get(stem(names[column]), ""), []).append(column)
    rest = groups.pop("", [])
    stems = Counter(stem(names[column]) for column in rest if stem(names[column]) != names[column])
    commonest = stems.most_common(1)[0][0] if stems else None
    numbered = [column for column in rest if stem(names[column]) == commonest]
    if spec.inputs[0].ids is not None and (labels or "y" in groups) and len(numbered) > len(rest) / 2:
        rest = numbered
    roles = {spec.names[0]: rest} | groups | ({"y": labels} if labels else {})
    return {array: _by_their_numbers(roles[array], names) for array in spec.names if array in roles}


def _fits(layout: Layout, spec: DataSpec, roles: Roles) -> bool:
    for slot in spec.inputs:
        count = len(roles.get(slot.name, []))
        least = 1 if layout.is_packed or slot.name in spec.masked else slot.size or 1
        if not least <= count <= (slot.size or count) + spec.is_language_model:
            return False
    return len(roles.get("y", [])) <= (spec.labels.size or layout.table.width)


def _without_remarks(layout: Layout, spec: DataSpec, columns: list[int], has_label: bool) -> list[int]:
    """A column with no number in it can only be one of classes."""
    named = [column for column in columns if layout.names[column] in LABEL_NAMES]
    if spec.loss != "mean_squared_error" and not (has_label or named):
        return columns

    def has_numbers(column: int) -> bool:
        cells = set(layout.table.column(column)) - {""}
        return not cells or any(map(holds_numbers, cells))

    kept = [column for column in columns if column in named or has_numbers(column)]
    needed = sum(1 if layout.is_packed else slot.size or 1 for slot in spec.inputs)
    return kept if len(kept) >= needed + (not has_label) else columns


def guessed(layout: Layout, spec: DataSpec, columns: list[int], labels: list[int], training: bool) -> Roles:
    if layout.names:
        columns = _without_remarks(layout, spec, columns, bool(labels))
        roles = _by_name(layout.names, spec, columns, labels)
        has_all_names = len(columns) == len(spec.inputs) if layout.is_packed else not training
        if _fits(layout, spec, roles) and ("y" in roles or has_all_names):
            return roles
        if not labels and any(stem(layout.names[column]) in _SURE_LABELS for column in roles.get("y", [])):
            raise _misfit(layout, spec, columns)
    roles = _in_order(layout, spec, columns, labels, training)
    if "y" in roles and not labels and not layout.is_packed and spec.inputs[0].size is None:
        layout.label_ends_row = not all(layout.table.column(columns[-1]))
    return roles

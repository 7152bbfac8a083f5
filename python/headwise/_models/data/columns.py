"""Chooses a table's columns: as the user names them, as the model remembers them, or by what they look like."""

from collections import Counter
from collections.abc import Sequence

from ..._io.log import log
from ..._io.numbers import is_number
from ..._io.tables import Row, Table, quoted
from . import number_columns, text_columns
from .header import LABEL_NAMES, TEXT_NAMES, WORD_NAMES, first_named, holds_numbers, take_header
from .layout import Layout
from .spec import DataSpec

_SAMPLE_ROWS = 200
_TARGET_NAMES = frozenset(("target", "targets", "tgt", "translation"))


def _holds_text(table: Table, columns: Sequence[int]) -> bool:
    """A row of ids may still have a class's name, and a typing error in a few must not turn them all into words."""
    sample = [[row.cells[column] for column in columns] for row in table.rows[:_SAMPLE_ROWS]]
    numeric = [[cell for cell in row if holds_numbers(cell)] for row in sample]
    has_id_lists = 2 * sum(any(" " in cell for cell in row) for row in numeric) > len(sample)
    is_wide = len(columns) > 3 and 2 * len(numeric[0]) > len(columns)
    digits, characters = (sum(len(cell) for row in rows for cell in row) for rows in (numeric, sample))
    return not (has_id_lists or is_wide or 2 * digits > characters)


def _holds_words(layout: Layout, columns: Sequence[int]) -> bool:
    """For a tagger, whose tags may be lists of numbers beside its words."""
    named = first_named([*WORD_NAMES, *sorted(TEXT_NAMES)], layout.names, columns) if layout.names else []
    if not named and len(columns) > 2:
        return _holds_text(layout.table, columns)
    return _holds_text(layout.table, named or columns[:1])


def _remembered_inputs(
    layout: Layout, spec: DataSpec, training: bool, label: str | None
) -> dict[str, list[int]] | None:
    slots = spec.inputs
    if not layout.names or not all(slot.name in spec.columns for slot in slots):
        return None
    if spec.translates and (label or (not training and layout.find(spec.columns[slots[1].name][0]) is None)):
        slots = slots[:1]
    found = {name: layout.find(name) for slot in slots for name in spec.columns[slot.name]}
    missing = [name for name, column in found.items() if column is None]
    if missing:
        some = ", ".join(missing[:12]) + ", …" * (len(missing) > 12)
        lack = f"none of the columns that the model was trained on: {some}"
        if len(missing) < len(found):
            lack = f"no column {missing[0]}, which the model was trained on"
        raise ValueError(
            f"{layout.table.path} has {lack}; it has {layout.listing(range(layout.table.width))}. "
            "Rename them, or name the inputs in order with --columns"
        )
    return {slot.name: [found[name] or 0 for name in spec.columns[slot.name]] for slot in slots}


def _remembered_label(layout: Layout, spec: DataSpec) -> list[int]:
    found = [layout.find(name) for name in spec.columns.get("y", [])]
    return [] if None in found else [column or 0 for column in found]


def _say_what_was_taken(layout: Layout) -> None:
    table, roles = layout.table, layout.roles
    parts = [f"{'the label' if name == 'y' else name} is {layout.titles(own)}" for name, own in roles.items()]
    if layout.label_ends_row:
        parts = ["the last number of each row is its label"]
    taken = {column for own in roles.values() for column in own}
    if unread := [column for column in range(table.width) if column not in taken]:
        parts.append(f"not read: {layout.titles(unread)}")
    if table.header:
        remedy = "--columns and --label change that"
    elif layout.is_text:
        remedy = f"Row {table.rows[0].number} is read as data; if it is a header, give its names to --columns"
    else:
        remedy = "A header can say otherwise"
    log.info("%s: %s. %s", table.path, "; ".join(parts), remedy)


def expected_names(spec: DataSpec, columns: Sequence[str], label: str | None) -> list[str]:
    """Those that the user gave, or that the model remembers."""
    return [*columns, *([label] if label else []), *(name for own in spec.columns.values() for name in own)]


def choose_columns(
    table: Table, spec: DataSpec, columns: Sequence[str], label: str | None, training: bool, says_text: bool
) -> Layout:
    """`says_text` is the user's word that it holds text."""
    expected = expected_names(spec, columns, label)
    layout = Layout(take_header(table, spec, expected, runs_on_text=spec.has_vocabulary and not training))
    labels = layout.require(label, "--label") if label else []
    inputs = None if columns else _remembered_inputs(layout, spec, training, label)
    if columns:
        usable = [column for name in columns for column in layout.require(name, "--columns")]
    else:
        labels = labels or _remembered_label(layout, spec)
        usable = [column for own in inputs.values() for column in own] if inputs else layout.but_the_index(spec.names)
    if inputs and set(usable) & set(labels):
        raise ValueError(f"--label is {label}, which the model reads as an input; name the inputs with --columns")
    usable = [column for column in usable if column not in labels]
    if not usable or (not (columns or inputs) and layout.names in (["label"], ["y"])):
        raise ValueError(f"{table.path} has no column but the label")

    if spec.has_vocabulary or spec.task == "none" or says_text:
        layout.is_text = spec.task != "none"
    else:
        layout.is_text = (
            _holds_words(layout, usable) if spec.task == "each_token" else _holds_text(layout.table, usable)
        )
    if (
        not (layout.is_text or table.header)
        and len(table.rows) == 1
        and not any(map(holds_numbers, table.rows[0].filled()))
    ):
        raise ValueError(f"{table.path} has a header, but no rows")
    layout.is_packed = not layout.is_text and layout.has_lists([*usable, *labels])
    if inputs:
        known = _TARGET_NAMES if spec.translates else LABEL_NAMES
        others = [column for column, name in enumerate(layout.names) if name in known and column not in usable]
        labels = labels or (
            others if len(others) == 1 and (training or "y" not in spec.columns or layout.is_text) else []
        )
        label_array = spec.inputs[1].name if len(inputs) < len(spec.inputs) else "y"
        layout.roles = inputs | ({label_array: labels} if labels else {})
    else:
        chooser = text_columns if layout.is_text else number_columns
        layout.roles = (chooser.as_named if columns else chooser.guessed)(layout, spec, usable, labels, training)
    if training and "y" not in layout.roles and not (spec.is_language_model or _needs_no_label(layout, spec)):
        raise ValueError(
            f"{table.path} has {layout.listing(range(layout.table.width))}, and no label; --label names it"
        )
    _check_keys(layout, spec)
    if (training or not (columns or inputs)) and not table.usual_columns:
        _say_what_was_taken(layout)
    return layout


def _check_keys(layout: Layout, spec: DataSpec) -> None:
    """A record that lacks an input's key would pass for a blank one. It may lack its label or target."""
    table = layout.table
    for slot in spec.inputs[: 1 if layout.is_text else None]:
        columns = layout.roles.get(slot.name, [])
        if len(columns) == 1 and columns[0] in table.first_without:
            row = Row(table.first_without[columns[0]], [])
            raise table.error(row, f"it has no key {quoted(layout.titles(columns))}, which holds the input")


def _needs_no_label(layout: Layout, spec: DataSpec) -> bool:
    return layout.is_text and spec.task in ("causal", "encoder_decoder")


def names_to_remember(layout: Layout, spec: DataSpec) -> dict[str, list[str]]:
    """Where other files may have more columns for an array, or the names could be data, they are no guide."""
    header, sizes = layout.table.header, {slot.name: slot.size for slot in spec.inputs}
    if header is None or layout.label_ends_row or layout.table.usual_columns:
        return {}
    names, counts = {}, Counter(layout.names)
    for array, columns in layout.roles.items():
        own = [header[column] for column in columns]
        is_whole = layout.is_text or layout.is_packed or array == "y" or len(own) >= (sizes[array] or len(own) + 1)
        is_unique = all(counts[layout.names[column]] == 1 for column in columns)
        if is_whole and is_unique and all(own) and not all(map(is_number, own)):
            names[array] = own
    return names

"""Keeps a new run from replacing one that was interrupted."""

import json
from pathlib import Path
from typing import Any

from .. import _core


def is_saved_model(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _core.looks_like_safetensors(file.read(8))


def _continues(state: dict[str, Any], saved: dict[str, Any]) -> bool:
    ours, theirs = state["history"], saved["history"]
    return bool(
        ours["run_end"] > 0
        and (state["seed"], ours["run_start"]) == (saved["seed"], theirs["run_start"])
        and ours["epochs"][: len(theirs["epochs"])] == theirs["epochs"]
    )


def check_no_run_is_lost(path: Path, model: _core.Model, resume: bool) -> None:
    """Raises if `path` holds an unfinished run, unless `model` is about to resume that very run."""
    if not is_saved_model(path):
        return
    try:
        saved = json.loads(_core.Model.load(path, "", 0).describe())
    except ValueError:
        return  # It holds no run that could be resumed.
    if not saved["unfinished"] or (resume and _continues(json.loads(model.describe()), saved)):
        return
    history = saved["history"]
    remedy = (
        "This model is not that run: load it with Model.load to resume it"
        if resume
        else "Finish it with --resume (resume=True in Python)"
    )
    raise ValueError(
        f"{path} holds an unfinished run, at epoch {len(history['epochs'])} of {history['run_end']}. "
        f"{remedy}, or replace it with --force (force=True in Python)"
    )

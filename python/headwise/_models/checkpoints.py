"""Finds the run to resume, and keeps another run from replacing it."""

from pathlib import Path
from typing import Any

from .. import _core


def is_saved_model(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _core.looks_like_safetensors(file.read(8))


def design(model: _core.Model) -> Any:
    """What a resumed run must share with the saved one. Its number of epochs may change."""
    graph = model.graph()
    del graph["training"]["epochs"]
    return graph


def changed_epochs(model: _core.Model, saved: _core.Model) -> int | None:
    """The network's number of epochs, if it has been changed since the run was saved."""
    planned, before = (each.graph()["training"]["epochs"] for each in (model, saved))
    return planned if planned != before else None


def run_begun_by(model: _core.Model, path: Path) -> _core.Model | None:
    """The run in `path`, if `model` is untrained and has its network and seed."""
    state = model.describe()
    if state["steps"] > 0 or not is_saved_model(path):
        return None
    try:
        saved = _core.Model.load(path, "", 0)
    except ValueError:
        return None
    theirs = saved.describe()
    return saved if theirs["steps"] > 0 and theirs["seed"] == state["seed"] and design(saved) == design(model) else None


def _continues(model: _core.Model, saved: _core.Model) -> bool:
    """Whether `model` has been through every epoch that `saved` has."""
    state, other = (each.describe() for each in (model, saved))
    ours, theirs = state["history"], other["history"]
    return other["steps"] == 0 or bool(
        state["seed"] == other["seed"]
        and (ours["run_start"] == theirs["run_start"] or not other["unfinished"])
        and ours["epochs"][: len(theirs["epochs"])] == theirs["epochs"]
        and design(model) == design(saved)
    )


def check_no_run_is_lost(path: Path, model: _core.Model, resume: bool) -> None:
    """Resuming may replace only an earlier state of the same run, and a new run only one that is finished."""
    if not (path.is_file() and path.stat().st_size > 0 if resume else is_saved_model(path)):
        return
    replace_it = "replace it with --force (force=True in Python)"
    try:
        saved = _core.Model.load(path, "", 0)
    except ValueError as error:
        if resume:
            raise ValueError(f"cannot resume from {path}: {error}. Choose another file, or {replace_it}") from None
        return
    state = saved.describe()
    history = state["history"]
    run = "an unfinished run" if state["unfinished"] else "a finished run"
    holds = f"{path} holds {run}, at epoch {len(history['epochs'])} of {history['run_end']}"
    if resume and not _continues(model, saved):
        raise ValueError(
            f"{holds}. This model has another network, seed or history: load that run with Model.load to resume it, "
            f"or {replace_it}"
        )
    if state["unfinished"] and not resume:
        raise ValueError(f"{holds}. Finish it with --resume (resume=True in Python), or {replace_it}")

"""Tells a model's own code from the user's, where the two must be answered differently."""

from types import FrameType


def is_model_code(frame: FrameType) -> bool:
    """Whether it belongs to a model that comes with transformers, or with a checkpoint."""
    return str(frame.f_globals.get("__name__")).startswith(("transformers.models.", "transformers_modules."))


def caller_of(frame: FrameType, through: str) -> FrameType:
    """The frame that called `frame`, past any functions whose names end in `through`."""
    frame = frame.f_back or frame
    while frame.f_code.co_name.endswith(through) and frame.f_back is not None:
        frame = frame.f_back
    return frame

"""headwise.status: finds the adapter that knows a model. It imports no host that the model does not come from."""

from importlib.util import find_spec
from typing import Any

from .._engine.layer import MultiHeadAttention
from .._engine.status import Status
from .._models.model import Model


def _packages(thing: Any) -> set[str]:
    return {base.__module__.partition(".")[0] for base in type(thing).__mro__}


def _of_module(model: Any) -> Status:
    if any("transformers" in _packages(x) for x in model.modules()):
        from ..transformers._status import status_of

        return status_of(model)

    from torch import nn

    from ..torch import _compat
    from ..torch._switch._state import is_on

    layers = [x for x in model.modules() if isinstance(x, nn.MultiheadAttention)]
    stock = [x for x in layers if "headwise" not in _packages(x)]
    is_served = is_on() or any("headwise" in _packages(x) for x in model.modules())
    assumed = _compat.ATTENTION if stock == layers else _compat.LAYER
    if is_served and (reason := _compat.UNSUPPORTED or assumed.unsupported_reason()):
        return Status(False, with_host={"attention": reason})
    if is_on() or (is_served and not stock):
        # PyTorch's own layers never ask for the weights. What another caller passes cannot be seen without running it.
        blocks = (x for x in model.modules() if type(x) in (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer))
        others = set(stock) - {part for block in blocks for part in block.children()}
        reason = "it returns its weights unless you pass need_weights=False, and the switch does not take such a call"
        return Status(True, with_host=dict.fromkeys(sorted(type(x).__name__ for x in others), reason))
    part = type(stock[0]).__name__ if stock else "attention"
    return Status(is_served, with_host={part: "it is not converted, and the switch for the process is off"})


def _of_session(session: Any) -> Status:
    if find_spec("onnx_ir"):
        from ..onnxruntime._session import status_of

        if found := status_of(session):
            return found
    reason = "the session was not made by headwise.onnxruntime, nor under its enable(), and no converted model is found"
    return Status(False, with_host={"attention": reason})


def status(model: Any) -> Status:
    """Whether `model` is `served` and `unpadded`, and what stays `with_host` and why. It does not run the model.

    `model` is a PyTorch module, such as a transformers model or a `SentenceTransformer`, or an ONNX Runtime session.
    """
    if isinstance(model, (Model, MultiHeadAttention)):
        return Status(True)
    if "torch" in _packages(model) and hasattr(model, "modules"):
        return _of_module(model)
    if "onnxruntime" in _packages(model):
        return _of_session(model)
    raise TypeError(f"model is a {type(model).__name__}; expected a PyTorch module or an ONNX Runtime session")

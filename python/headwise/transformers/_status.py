"""`headwise.status` for a module that holds transformers models."""

from torch import nn

from .._engine.status import Status
from ..torch._switch._state import is_on
from . import _attention, _loading
from ._compat import NAME, implementation
from ._model_code import is_caller
from ._unpad.forward import ModelForward, installed_forward
from ._unpad.install import outermost_models


def status_of(module: nn.Module) -> Status:
    served, ways = False, set()
    with_host: dict[str, str] = {}
    for model in outermost_models(module):
        names = {implementation(x.config) for x in _loading.models_in(model)}
        if NAME in names:
            callers = {type(x) for x in model.modules() if is_caller(type(x))}
            reasons = {
                x.__name__: _attention.unsupported_reason(x, ()) or _attention.left_to_eager.get(x) for x in callers
            }
            served |= not all(reasons.values())
            with_host |= {name: reason for name, reason in reasons.items() if reason}
            with_host |= dict.fromkeys(_loading.own_attention(model), "it computes attention itself")
        elif is_on() and "sdpa" in names:
            served = True
        else:
            with_host["attention"] = _loading.unsupported_reason(model) or f'it is not switched to "{NAME}"'
        if not isinstance(forward := installed_forward(model), ModelForward):
            with_host["padding"] = "the model has not been given to unpad"
        elif forward.findings.packs and NAME in names:
            ways.add("packing")
        else:
            ways.add("groups")
            if forward.findings.pooling in ("final", "both ends") or -1 in forward.findings.ends:
                with_host["padding on the right"] = "the model reads it, so those rows are computed whole"
    return Status(served, bool(ways), with_host, " and ".join(sorted(ways)) or None)

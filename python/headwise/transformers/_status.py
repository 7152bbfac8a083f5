"""`headwise.status` for a module that holds transformers models."""

from torch import nn
from transformers import PreTrainedModel

from .._engine.status import Status
from . import _loading
from ._unpadded import installed_forward


def status_of(model: nn.Module) -> Status:
    models = [x for x in model.modules() if isinstance(x, PreTrainedModel)]
    served = any(x.config._attn_implementation == _loading.NAME for x in models)
    return Status(served, any(map(installed_forward, models)))

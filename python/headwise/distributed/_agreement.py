"""One exchange before any work, so that a mistake on one rank is the same error on all, and never a hang."""

import json
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

_MESSAGE_BYTES = 2048
_ERRORS = (TypeError, ValueError, RuntimeError)
T = TypeVar("T")
Facts = dict[str, Any]


def checked_group(group: Any) -> dist.ProcessGroup:
    if not dist.is_available() or not dist.is_initialized():
        raise RuntimeError("torch.distributed is not initialised; start with torchrun, and call init_process_group()")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is {group!r}; expected a process group that this rank belongs to")
    return group


def checksum(tensor: Tensor) -> str:
    """Of the values, whatever their strides."""
    values = tensor.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    return f"{zlib.crc32(values.view(torch.uint8).numpy().tobytes()):08x}"


def _message_device(group: dist.ProcessGroup, given: Any) -> torch.device:
    """NCCL fails, or hangs, if the ranks all use device 0, as they do where nobody has called `set_device`."""
    if "cpu:" in dist.get_backend_config(group):
        return torch.device("cpu")
    if getattr(given, "is_cuda", False):
        return torch.device(given.device)
    return group.bound_device_id or torch.device("cuda", torch.cuda.current_device())


def exchange(group: dist.ProcessGroup, given: Any, prepare: Callable[[], tuple[T, Facts]]) -> tuple[T, list[Facts]]:
    """Runs `prepare`, and returns its result with every rank's facts. If it fails on any rank, all raise.

    `given` is this rank's first argument, as yet unchecked.
    """
    try:
        result, facts = prepare()
    except _ERRORS as error:
        facts = {"error": [isinstance(error, kind) for kind in _ERRORS].index(True), "message": str(error)[:300]}
    text = bytearray(json.dumps(facts, ensure_ascii=False).encode(errors="replace").ljust(_MESSAGE_BYTES))
    device = _message_device(group, given)
    messages = torch.empty(group.size(), _MESSAGE_BYTES, dtype=torch.uint8, device=device)
    dist.all_gather(list(messages), torch.frombuffer(text, dtype=torch.uint8).to(device), group)
    everyone = [json.loads(message.tobytes()) for message in messages.cpu().numpy()]
    for rank, theirs in enumerate(everyone):
        if "error" in theirs:
            raise _ERRORS[theirs["error"]](f"on rank {rank}, {theirs['message']}")
    return result, everyone


def require_same(everyone: list[Facts], key: str = "same") -> None:
    """`key` holds a mapping from descriptions to values."""
    for rank, theirs in enumerate(everyone):
        for name in everyone[0][key] | theirs[key]:
            ours, other = everyone[0][key].get(name), theirs[key].get(name)
            if str(ours) != str(other):
                raise ValueError(f"the ranks disagree on {name}: rank 0 has {ours}, and rank {rank} has {other}")


def outline(tensor: Tensor, dim: int | None = None) -> str:
    """What the ranks' slices of one tensor have in common. `dim` is the axis that it is cut along, if any."""
    shape = [str(size) for size in tensor.shape]
    if dim is not None:
        shape[dim] = "length"
    gradient = " with a gradient" * (tensor.requires_grad and torch.is_grad_enabled())
    return f"{str(tensor.dtype).removeprefix('torch.')} [{', '.join(shape)}] on {tensor.device.type}{gradient}"

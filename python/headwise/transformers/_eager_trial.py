"""Tries a model's eager attention on a tiny input, since its body may change while its arguments stay the same."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar

from .._engine.hosts import constant_when_compiled, run_apart
from .._engine.options import Options
from ..torch._routes import composite
from . import _compat
from ._model_code import eager_attention

_TOKENS = 4
#: The size of the scores in each row of the batch. Only large ones show a soft cap or a clamp.
_SPREADS = (0.5, 2.0, 8.0, 32.0, 128.0, 512.0) * 4
#: As a share of a row's largest result. A program may have let float32 products round to bfloat16.
_TOLERANCE = 5e-3
_TENSORS = ("position_bias", "s_aux", "sinks")

#: For a class of layer, the keywords of a call and whether it has a mask: why it is left to eager, or None.
verdicts: dict[tuple[type, tuple[str, ...], bool], str | None] = {}


def mismatch(
    module: nn.Module, q: Tensor, v: Tensor, mask: Any, names: tuple[str, ...], given: dict[str, Any]
) -> str | None:
    """Why this call is left to eager, if that is not the formula of Headwise. `names` are the keywords with a value."""
    kind = type(module), names, mask is not None
    # A compiler may trace a call twice, and must then find the same path.
    if not (is_compiling := torch.compiler.is_dynamo_compiling()) and kind in verdicts:
        return verdicts[kind]
    sizes = tuple(int(guard_scalar(int(x))) for x in (q.shape[1], v.shape[1], q.shape[3], v.shape[3]))
    settings: list[tuple[str, Any]] = [(name, x) for name, x in given.items() if x is None or isinstance(x, bool)]
    settings += [("sliding_window", _TOKENS - 1)] * ("sliding_window" in names)
    settings += [(name, guard_scalar(float(given[name]))) for name in ("scaling", "softcap") if name in names]
    axes = tuple((name, given[name].dim()) for name in _TENSORS if name in names)
    if is_compiling:
        _compat.note_traced_module(module)
    return _judge(None if is_compiling else module, kind, sizes, tuple(settings), axes)


@constant_when_compiled
def _judge(
    module: nn.Module | None, kind: tuple[type, tuple[str, ...], bool], sizes: tuple[int, ...], settings: Any, axes: Any
) -> str | None:
    layer, _, is_masked = kind
    module = _compat.take_traced_module() if module is None else module

    def judge() -> None:
        try:
            differs = module is not None and _differs(module, is_masked, sizes, dict(settings), dict(axes))
        except Exception:  # It needs more than a trial can give it, so its arguments alone decide.
            differs = False
        reason = f"the attention of {layer.__name__} is not the formula that Headwise computes, so it runs as eager"
        verdicts[kind] = reason if differs else None

    if kind not in verdicts:
        run_apart(judge)
    return verdicts[kind]


def _stand_in(module: nn.Module, sinks: Tensor | None) -> nn.Module:
    """A shallow copy that is not training. Eager reads the layer's sinks, which may be sharded or on another device."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), training=False)
    if getattr(module, "layer_idx", None) == 0:  # A formula that depends on the layer's number is plain in the first.
        vars(copy)["layer_idx"] = 1
    tensors = vars(module) | dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
    for name, x in tensors.items():
        if sinks is not None and isinstance(x, Tensor) and x.numel() == len(sinks):
            vars(copy)[name] = sinks.view(x.shape)
    return copy


def _differs(
    module: nn.Module, is_masked: bool, sizes: tuple[int, ...], given: dict[str, Any], axes: dict[str, int]
) -> bool:
    (heads, key_heads, size, value_size), batch = sizes, len(_SPREADS)
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    scale = size**-0.5 if given.get("scaling") is None else given["scaling"]
    spread = torch.tensor(_SPREADS, dtype=torch.float32).view(-1, 1, 1, 1)
    q = random(batch, heads, _TOKENS, size) * spread.sqrt() / (scale * size**0.5)
    k = random(batch, key_heads, _TOKENS, size) * spread.sqrt()
    v = random(batch, key_heads, _TOKENS, value_size) * spread
    q, k, v = (x.bfloat16().float() for x in (q, k, v))
    mask = torch.full((batch, 1, _TOKENS, _TOKENS), torch.finfo(torch.float32).min, dtype=torch.float32).triu(1)
    mask[-1, :, :, 1] = torch.finfo(torch.float32).min
    if given.get("sliding_window"):  # Eager may apply it too, if that hides no more than the mask does.
        mask[:, :, -1, 0] = torch.finfo(torch.float32).min

    bias, sinks = mask if is_masked else None, None
    if "position_bias" in axes:
        given["position_bias"] = random(batch, heads, _TOKENS, _TOKENS)
        bias = given["position_bias"] + (0 if bias is None else bias)
    for name in axes.keys() & {"s_aux", "sinks"}:
        sinks = random(heads) if sinks is None else sinks
        given[name] = sinks.view(-1, 1, 1).expand(batch, heads, _TOKENS, 1) if axes[name] == 4 else sinks
    options = Options(bias=bias, sinks=sinks, scale=scale, softcap=given.get("softcap") or None)
    expected = composite.attend(q, k, v, options, False)[0].transpose(1, 2)

    layer: type = type(module)
    eager = eager_attention(layer)
    found = eager(_stand_in(module, sinks), q, k, v, mask if is_masked else None, **given, dropout=0.0)[0]
    if found.requires_grad:  # It reads one of the layer's parameters, whatever value that has now.
        return True
    error = (found.reshape(expected.shape) - expected).abs()
    return not (error <= _TOLERANCE * expected.abs().amax((1, 2, 3), keepdim=True)).all()

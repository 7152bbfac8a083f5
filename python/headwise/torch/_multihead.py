"""PyTorch's multi-head layer."""

import math
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from .. import _core
from .._engine.fallback import report_fallback, unknown_reason
from .._engine.options import Options
from . import _compat, _device, _dispatch, _drop_in, _tensors

Model = TypeVar("Model", bound=nn.Module)


def _keep_forward_in_use(module: nn.Module, arguments: Any) -> None:
    """In eval mode `nn.TransformerEncoderLayer` bypasses its attention's forward, unless a submodule has a hook."""


class MultiheadAttention(nn.MultiheadAttention):
    """`torch.nn.MultiheadAttention`, with the same arguments, parameters and `state_dict`, on Headwise's kernels.

    Two results differ: a query that sees no key gives the output bias, not NaN, and `is_causal=True` needs no mask.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_forward_pre_hook(_keep_forward_in_use)

    __init__.__wrapped__ = nn.MultiheadAttention.__init__  # type: ignore[attr-defined]  # Shows its signature.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # torch.fx keeps only PyTorch's own layers whole, and could not trace this one's checks.
        query = args[0] if args else kwargs.get("query")
        if isinstance(query, torch.fx.Proxy) and isinstance(query.tracer, torch.fx.Tracer):
            return query.tracer.create_proxy("call_module", query.tracer.path_of_module(self), args, kwargs)
        return super().__call__(*args, **kwargs)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
        **unknown: Any,
    ) -> tuple[Tensor, Tensor | None]:
        reason = unknown_reason(unknown) or _compat.UNSUPPORTED or _compat.LAYER.unsupported_reason()
        if need_weights and (attn_mask is not None or not is_causal):
            # On another device, PyTorch's own layer is the faster way to the weights.
            reason = reason or _device.unsupported_reason(query)
        if reason or self.head_dim > _core.MAX_HEAD_SIZE:
            stock = super().forward(
                query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal, **unknown
            )
            _tensors.fall_back(reason or f"the head size is over {_core.MAX_HEAD_SIZE}")
            return stock
        nested = query if query.is_nested else None
        if nested is not None:
            query, key_padding_mask = _padded(query, key, value, key_padding_mask, attn_mask)
            key = value = query
        batched = self._check_inputs(query, key, value)
        batch_first = self.batch_first or nested is not None

        q, k, v = (self._split_heads(x, batched, batch_first) for x in self._project(query, key, value))
        scores_shape = (q.shape[0], self.num_heads, q.shape[2], k.shape[2])
        mask, bias = _merge_masks(attn_mask, key_padding_mask, scores_shape, batched)
        k, v, added = self._prepend_constant_keys(k, v)
        if added:
            mask = None if mask is None else functional.pad(mask, (added, 0), value=True)
            bias = None if bias is None else functional.pad(bias, (added, 0))
        dropout = float(self.dropout) if self.training else 0.0
        if bias is not None and _drop_in.is_recorded(q, k, v, bias):
            is_kept_by_stock = not (need_weights or dropout or is_causal or bias.requires_grad)
            bias = bias if is_kept_by_stock and key_padding_mask is None else _drop_in.snapshot(bias)
        seed = _tensors.as_seed(None, query) if dropout > 0 and need_weights else None
        causal = bool(is_causal) and attn_mask is None
        options = Options(mask, bias, seed=seed, causal=causal, offset=added, dropout=dropout)

        attended = _dispatch.attend(q, k, v, options, False)[0]
        attended = attended.transpose(1, 2) if batch_first or not batched else attended.permute(2, 0, 1, 3)
        output = functional.linear(attended.flatten(2), self.out_proj.weight, self.out_proj.bias)
        weights = None
        if need_weights:
            weights = _dispatch.attend(q, k, None, options, False)[0]
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights.roll(-added, -1) if added else weights
        if nested is not None:
            rows = [padded[: len(original)] for padded, original in zip(output, nested.unbind(), strict=True)]
            return torch.nested.as_nested_tensor(rows, layout=nested.layout), weights
        return (output, weights) if batched else (output[0], None if weights is None else weights[0])

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> bool:
        """Returns whether they have a batch."""
        rank = query.dim()
        for name, x, width in (("query", query, self.embed_dim), ("key", key, self.kdim), ("value", value, self.vdim)):
            if rank not in (2, 3) or _tensors.check_input(name, x).dim() != rank or x.shape[-1] != width:
                raise ValueError(
                    f"{name} has shape {list(x.shape)}; expected width {width}, in 2 or 3 dimensions like query"
                )
        batch_axis = 0 if self.batch_first else 1
        if key.shape[:-1] != value.shape[:-1] or (rank == 3 and key.shape[batch_axis] != query.shape[batch_axis]):
            shapes = ", ".join(str(list(x.shape)) for x in (query, key, value))
            raise ValueError(
                f"query, key and value have shapes {shapes}; expected one batch size, and as many values as keys"
            )
        return rank == 3

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        packed = self.in_proj_weight
        if packed is not None and query is key and key is value:
            return functional.linear(query, packed, self.in_proj_bias).chunk(3, -1)
        weights = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight) if packed is None else packed.chunk(3)
        biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return tuple(functional.linear(*parts) for parts in zip((query, key, value), weights, biases, strict=True))

    def _split_heads(self, x: Tensor, batched: bool, batch_first: bool) -> Tensor:
        """As `[batch, heads, length, size]`, without a copy."""
        x = x.reshape(*x.shape[:-1], self.num_heads, self.head_dim)
        if not batched:
            return x.transpose(0, 1)[None]
        return x.transpose(1, 2) if batch_first else x.permute(1, 2, 0, 3)

    def _prepend_constant_keys(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, int]:
        """PyTorch appends them. In front, an offset is enough to show them to every causal query."""
        shape = (k.shape[0], self.num_heads, 1, self.head_dim)
        keys, values = [], []
        if self.bias_k is not None and self.bias_v is not None:
            keys.append(self.bias_k.to(k.dtype).view(shape[1:]).expand(shape))
            values.append(self.bias_v.to(v.dtype).view(shape[1:]).expand(shape))
        if self.add_zero_attn:
            keys.append(k.new_zeros(shape))
            values.append(v.new_zeros(shape))
        return (torch.cat([*keys, k], 2), torch.cat([*values, v], 2), len(keys)) if keys else (k, v, 0)


_compat.register_quantization(MultiheadAttention)


def _padded(query: Tensor, key: Tensor, value: Tensor, *masks: Tensor | None) -> tuple[Tensor, Tensor]:
    """`nn.TransformerEncoder` turns a padded batch into a nested tensor and drops the mask. This turns it back."""
    if query is not key or key is not value or any(mask is not None for mask in masks):
        raise ValueError("query is a nested tensor; expected self-attention without masks for those")
    lengths = torch.tensor([len(sequence) for sequence in query.unbind()], device=query.device)
    padded = query.to_padded_tensor(0.0)
    return padded, torch.arange(padded.shape[1], device=query.device) >= lengths[:, None]


def _only_hides(mask: Tensor) -> bool:
    """Whether a float mask is just a boolean one, as in `nn.Transformer`. A tracer cannot know; a GPU would wait."""
    if mask.requires_grad or not mask.is_cpu or _compat.is_traced():
        return False
    return bool(((mask == 0) | (mask == -math.inf)).all())


def _merge_masks(
    attn_mask: Tensor | None, padding: Tensor | None, scores_shape: tuple[int, int, int, int], batched: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Returns a mask and a bias. The padding takes whichever is free, so that the two are not multiplied out."""
    if attn_mask is None and padding is None:
        return None, None
    batch, heads, queries, keys = scores_shape
    for name, given, shapes in (
        ("attn_mask", attn_mask, [(queries, keys), (batch * heads, queries, keys)]),
        ("key_padding_mask", padding, [(batch, keys) if batched else (keys,)]),
    ):
        if given is not None and not any(tuple(given.shape) == shape for shape in shapes):
            expected = " or ".join(str(list(shape)) for shape in shapes)
            raise ValueError(f"{name} has shape {list(given.shape)}; expected {expected}")
        if given is not None and given.dtype != torch.bool and not given.is_floating_point():
            raise TypeError(
                f"{name} has type {given.dtype}; expected bool, where True hides, or floating-point numbers"
            )
    mask = bias = None
    if attn_mask is not None:
        attn_mask = attn_mask.reshape(scores_shape) if attn_mask.dim() == 3 else attn_mask
        mask, bias = (~attn_mask, None) if attn_mask.dtype == torch.bool else (None, attn_mask)
    if padding is None:
        return mask, bias
    padding = padding.reshape(batch, 1, 1, keys)
    if padding.dtype == torch.bool:
        return (~padding, bias) if mask is None else (mask, torch.where(padding, -math.inf, 0.0))
    if bias is None:
        return mask, padding
    return (padding == 0, bias) if _only_hides(padding) else (None, bias + padding)


def convert(model: Model) -> Model:
    """Switch every `torch.nn.MultiheadAttention` in `model` to Headwise, in place, and return `model`.

    The layers and their parameters stay the same objects, so optimizers, hooks and tied weights go on working.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
    layers = [module for module in model.modules() if isinstance(module, nn.MultiheadAttention)]
    stock = [x for x in layers if parametrize.type_before_parametrizations(x) is nn.MultiheadAttention]
    others = [x for x in layers if x not in stock and not isinstance(x, MultiheadAttention)]
    custom = sorted({type(layer).__name__ for layer in others})
    if len(others) == len(layers):
        raise ValueError(
            f"{type(model).__name__} has no torch.nn.MultiheadAttention to convert. {_advice(model, custom)}"
        )
    if custom:
        report_fallback(f"convert() leaves subclasses of nn.MultiheadAttention as they are: {', '.join(custom)}")
    for layer in stock:
        # A parametrization makes a subclass with a property for each of its tensors, which copies of the layer share.
        if parametrize.is_parametrized(layer):
            layer.__class__ = type(type(layer).__name__, (MultiheadAttention,), dict(vars(type(layer))))
        else:
            layer.__class__ = MultiheadAttention
        layer.register_forward_pre_hook(_keep_forward_in_use)
    return model


def _advice(model: nn.Module, subclasses: list[str]) -> str:
    """Advice for a model that `convert` has nothing to do with."""
    packages = {base.__module__.partition(".")[0] for module in model.modules() for base in type(module).__mro__}
    if "transformers" in packages:
        return (
            'For a transformers model, `import headwise.transformers` and load it with attn_implementation="headwise".'
        )
    if "keras" in packages:
        return "For a Keras model, build it with headwise.keras.MultiHeadAttention."
    if subclasses:
        return f"Derive {', '.join(subclasses)} from headwise.torch.MultiheadAttention instead."
    return "If it calls scaled_dot_product_attention, call headwise.torch.scaled_dot_product_attention instead."

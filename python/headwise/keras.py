"""Keras's multi-head layer on Headwise's kernels. This file has every private name of Keras's that Headwise uses."""

import inspect
import math
import re
from typing import Any, NamedTuple

import numpy as np

from ._engine.attention import attention, attention_weights
from ._engine.fallback import report_fallback, unknown_reason
from ._engine.hosts import assumption

try:
    import keras
except ModuleNotFoundError as error:
    if error.name is None or error.name.partition(".")[0] not in ("tensorflow", "jax"):
        raise
    raise ModuleNotFoundError(
        f"Keras is set to its {error.name} back end, which is not installed. Headwise's kernels serve the PyTorch one: "
        "set KERAS_BACKEND=torch before Keras is imported",
        name=error.name,
    ) from error

__all__ = ["MultiHeadAttention"]

_Stock = keras.layers.MultiHeadAttention
#: The arguments of the stock layer's methods, in order. Each may have `use_causal_mask` after them.
_ARGUMENTS = {
    "call": "query value key query_mask value_mask key_mask attention_mask return_attention_scores training",
    "_compute_attention_mask": "query value query_mask value_mask key_mask attention_mask",
    "_compute_attention": "query key value attention_mask training return_attention_scores",
}
_KNOWN_SETTINGS = re.compile(
    r"num_heads|(key|value)_dim|dropout|use_(bias|gate)|output_shape|attention_axes|sliding_window|flash_attention|seed"
    r"|\w+_(initializer|regularizer|constraint)|self|kwargs"
)
#: What a later Keras has added to the constructor, with the defaults. A layer that sets any is left to Keras.
_NEW_SETTINGS = {
    x.name: x.default
    for x in inspect.signature(_Stock.__init__).parameters.values()
    if not _KNOWN_SETTINGS.fullmatch(x.name)
}


class _Masks(NamedTuple):
    """The masks of a call, kept apart so that they are not multiplied out to queries × keys."""

    query: Any = None
    key: Any = None
    pairs: Any = None
    causal: bool = False
    window: tuple[int, int] | None = None


@assumption(
    "keras",
    "the private methods of MultiHeadAttention",
    purpose="hand the masks and the projected inputs to the kernels",
    otherwise="the stock layer runs",
)
def _METHODS() -> bool:
    """`call` must pass what one method returns on to the other, and the stock methods must compute what ours do."""
    for method, names in _ARGUMENTS.items():
        given = list(inspect.signature(getattr(_Stock, method)).parameters)[1:]
        if given not in (names.split(), [*names.split(), "use_causal_mask"]):
            return False

    class Probe(_Stock):  # type: ignore[misc,valid-type]
        def _compute_attention_mask(self, *args: Any, **kwargs: Any) -> _Masks:
            return _Masks(pairs=super()._compute_attention_mask(*args, **kwargs))

        def _compute_attention(self, q: Any, k: Any, v: Any, masks: _Masks, *args: Any, **kwargs: Any) -> Any:
            return super()._compute_attention(q, k, v, masks.pairs, *args, **kwargs)

    x = np.sin(np.arange(16, dtype="float32")).reshape(1, 4, 4)
    window = {"sliding_window": 2} if "sliding_window" in inspect.signature(_Stock.__init__).parameters else {}
    layer = Probe(1, 4, dropout=0.5, seed=0, use_bias=False, kernel_initializer="zeros", dtype="float32", **window)
    layer.build(x.shape, x.shape)
    for weight in layer.trainable_weights:
        weight.assign(np.eye(4).reshape(weight.shape))
    layer._dropout_layer.seed_generator.next()
    # Fewer queries than keys show where a causal mask puts them.
    pairs = np.array([[[1, 1, 1, 1], [0, 1, 1, 1], [1, 1, 1, 1]]], bool)
    output = layer(x[:, :3], x, attention_mask=pairs, use_causal_mask=True)
    visible = [[1, 0, 0, 0], [0, 1, 0, 0], [getattr(layer, "_sliding_window", None) != 2, 1, 1, 0]]
    weights = np.exp(x[0, :3] @ x[0].T / 2) * visible
    expected = weights / weights.sum(1, keepdims=True) @ x
    return bool(keras.ops.all(keras.ops.abs(output - keras.ops.convert_to_tensor(expected, "float32")) < 0.02))


@assumption("keras", "_flatten_layers", purpose="lists a model's layers", otherwise="capture misses those in lists")
def _FLATTEN_LAYERS() -> bool:
    outer, middle, inner = layers = [keras.Layer(name="probe") for _ in range(3)]
    outer.parts, middle.parts = [middle], [inner]
    return set(outer._flatten_layers()) == set(layers)


def _all_layers(model: Any) -> list[Any]:
    """At any depth, for `capture`. The public `layers` gives one level, and only of a `keras.Model`."""
    return list(model._flatten_layers()) if _FLATTEN_LAYERS.holds() else []


@keras.saving.register_keras_serializable(package="headwise")
class MultiHeadAttention(keras.layers.MultiHeadAttention):  # type: ignore[misc]
    """`keras.layers.MultiHeadAttention`, with the same arguments, weights and config.

    Headwise's kernels serve the PyTorch back end. On the others this is the stock layer, and says so once.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Here, since a Keras that has renamed the methods below never calls them.
        if reason := self._unsupported_reason():
            report_fallback(reason)
        return super().__call__(*args, **kwargs)

    def _unsupported_reason(self) -> str | None:
        if (backend := keras.backend.backend()) != "torch":
            return f"Keras is using its {backend} back end; set KERAS_BACKEND=torch"
        changed = [name for name, default in _NEW_SETTINGS.items() if self.get_config().get(name, ...) != default]
        return _METHODS.unsupported_reason() or unknown_reason(changed)

    def _is_served(self, query: Any = None, *_: Any, **__: Any) -> bool:
        # Keras finds shapes by calling layers on meta tensors, where there is nothing to compute.
        return self._unsupported_reason() is None and not getattr(query, "is_meta", False)

    def _compute_attention_mask(self, *args: Any, **kwargs: Any) -> Any:
        masks = self._separate_masks(*args, **kwargs) if self._is_served(*args, **kwargs) else None
        return masks or super()._compute_attention_mask(*args, **kwargs)

    def _compute_attention(self, *args: Any, **kwargs: Any) -> Any:
        return (self._attend if self._is_served(*args, **kwargs) else super()._compute_attention)(*args, **kwargs)

    def _separate_masks(
        self,
        query: Any,
        value: Any,
        query_mask: Any = None,
        value_mask: Any = None,
        key_mask: Any = None,
        attention_mask: Any = None,
        use_causal_mask: bool = False,
    ) -> _Masks | None:
        """None unless the attention is along one axis of tokens."""
        if len(query.shape) != 3 or self.attention_axes != (1,):
            return None
        query_mask, value_mask, key_mask, attention_mask = (
            None if mask is None else keras.ops.cast(mask, "bool")
            for mask in (query_mask, value_mask, key_mask, attention_mask)
        )
        if value_mask is not None:
            key_mask = value_mask if key_mask is None else key_mask & value_mask
        width = getattr(self, "_sliding_window", None)
        window = None if width is None else (width - 1, width - 1)
        return _Masks(query_mask, key_mask, attention_mask, use_causal_mask, window)

    def _attend(
        self,
        query: Any,
        key: Any,
        value: Any,
        attention_mask: Any = None,
        training: bool | None = None,
        return_attention_scores: bool = False,
        use_causal_mask: bool = False,
    ) -> tuple[Any, Any]:
        masks = attention_mask
        if not isinstance(masks, _Masks):
            masks = _Masks(pairs=attention_mask, causal=use_causal_mask)
        # [batch axes..., heads, attention axes..., size], and then the attention axes as one.
        rank, axes = query.dim(), list(self.attention_axes)
        order = [axis for axis in range(rank - 1) if axis not in axes] + axes + [rank - 1]
        first = rank - 1 - len(axes)
        query, key, value = (x.permute(order) for x in (query, key, value))
        query_shape, key_shape = query.shape[first:-1], key.shape[first:-1]
        q, k, v = (x.flatten(first, -2) for x in (query, key, value))
        options: dict[str, Any] = {
            "mask": None if masks.pairs is None else _flat_mask(masks.pairs, first, query_shape, key_shape),
            "bias": None
            if masks.key is None
            else q.new_zeros(masks.key.shape).masked_fill(~masks.key, -math.inf)[:, None, None],
            "causal": bool(masks.causal),
            "window": masks.window,
            "offset": 0,
        }
        dropout = self.dropout if training else 0.0
        output = attention(q, k, v, dropout=dropout, seed=self._next_seed() if dropout > 0 else None, **options)
        scores = attention_weights(q, k, **options) if return_attention_scores else None
        if masks.query is not None:
            hidden = ~masks.query[:, None, :, None]
            output = output.masked_fill(hidden, 0)
            scores = None if scores is None else scores.masked_fill(hidden, 0)
        output = output.unflatten(first, query_shape).permute([order.index(axis) for axis in range(rank)])
        return output, None if scores is None else scores.reshape(*scores.shape[:-2], *query_shape, *key_shape)

    def _next_seed(self) -> Any:
        seed, counter = self._dropout_layer.seed_generator.next().long()
        return seed * 2**31 + counter


def _flat_mask(mask: Any, leading_axes: int, query_shape: tuple[int, ...], key_shape: tuple[int, ...]) -> Any:
    """Keras adds a mask's missing axes just before the attention axes."""
    mask = keras.ops.cast(mask, "bool")
    inner = 2 * len(query_shape)
    while mask.dim() < leading_axes + inner:
        mask = mask.unsqueeze(max(mask.dim() - inner, 0))
    if inner == 2:
        return mask
    leading = mask.shape[:leading_axes]
    mask = mask.expand(*leading, *query_shape, *key_shape)
    return mask.reshape(*leading, math.prod(query_shape), math.prod(key_shape))

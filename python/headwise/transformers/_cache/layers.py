"""transformers' dynamic cache, without its copy for each token, and perhaps quantized."""

import copy
import functools
import sys
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.cache_utils import CacheLayerMixin, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ..._engine.blocks import BLOCK_SIZE, Kind, check_kind, shape_of_numbers
from ...torch import _tensors
from ...torch._compat import is_traced
from ...torch._quantized import dequantize
from .. import _compat
from .._lazy_tensor import Blocks, LazyTensor
from .._model_code import caller_of, is_model_code
from .growth import Growth, compact


def _dequantized(blocks: Blocks, dtype: torch.dtype) -> Tensor:
    _tensors.fall_back("something other than Headwise's kernels reads a quantized cache, so it is dequantized whole")
    return dequantize(blocks.data, blocks.kind).to(dtype)


class GrowingLayer(DynamicLayer):  # type: ignore[misc]
    """If it has a kind, `keys` and `values` are the bytes, which can be cropped and reordered as numbers can.

    A model that computes with those itself expects numbers, so the layer then gives up its kind.
    """

    #: Of the numbers that the bytes stand for.
    _number_type = torch.float32

    def __init__(self, kind: Kind | None = None, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.kind = kind
        self._growth = Growth(kind)

    @property
    def keys(self) -> Tensor:
        return self._keys if self.kind is None else self._for_reader(self._keys)

    @keys.setter
    def keys(self, keys: Tensor) -> None:
        self._keys = keys

    @property
    def values(self) -> Tensor:
        return self._values if self.kind is None else self._for_reader(self._values)

    @values.setter
    def values(self, values: Tensor) -> None:
        self._values = values

    def _for_reader(self, stored: Tensor) -> Tensor:
        """A model gets a stand-in for the numbers, since many look only at its shape or device."""
        # A cache's `__iter__` reads its layers for whoever iterates.
        if torch.compiler.is_compiling() or not is_model_code(caller_of(sys._getframe(1), through="__iter__")):
            return stored
        if self.kind is None or stored is None or stored.numel() == 0:
            return stored
        blocks = Blocks(stored, self.kind)
        shape = shape_of_numbers(stored.shape, self.kind)
        return LazyTensor(blocks, functools.partial(self._numbers_of, blocks), shape, self._number_type, stored.device)

    def _numbers_of(self, blocks: Blocks) -> Tensor:
        """They are the layer's own from then on, so that a model may also change them in place."""
        if blocks.data is self._keys or blocks.data is self._values:
            self.unquantize()
        numbers: Tensor | None = getattr(blocks.data, "_headwise_numbers", None)
        return _dequantized(blocks, self._number_type) if numbers is None else numbers

    def unquantize(self) -> None:
        """From now on it holds numbers."""
        if self.kind is not None and self.is_initialized:
            stored = self._keys, self._values
            self._keys, self._values = (
                _dequantized(Blocks(x, self.kind), self._number_type) if x.numel() else x.to(self._number_type)
                for x in stored
            )
            for x, numbers in zip(stored, (self._keys, self._values), strict=True):
                x._headwise_numbers = numbers  # type: ignore[attr-defined]
        self.kind, self._growth = None, Growth()

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        super().lazy_initialization(key_states, value_states)
        if self.kind is None:
            return
        if key_states.shape[-1] % BLOCK_SIZE != 0 or value_states.shape[-1] % BLOCK_SIZE != 0:
            self.is_initialized = False
            raise ValueError(
                f"kind is {self.kind!r}, but the model's keys and values have sizes {key_states.shape[-1]} and "
                f"{value_states.shape[-1]}; expected multiples of {BLOCK_SIZE}"
            )
        self._number_type = key_states.dtype
        self._keys, self._values = self._keys.byte(), self._values.byte()

    def _as_numbers(self, stored: Tensor, like: Tensor) -> Tensor:
        if self.kind is None:
            return stored
        blocks = Blocks(stored, self.kind)
        if is_traced():
            return _dequantized(blocks, like.dtype)
        build = functools.partial(_dequantized, blocks, like.dtype)
        return LazyTensor(blocks, build, (*stored.shape[:-1], like.shape[-1]), like.dtype, like.device)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        keys, values = self._growth.update(self, key_states, value_states)
        return self._as_numbers(keys, key_states), self._as_numbers(values, value_states)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._growth.reorder(self, beam_idx)

    def reset(self) -> None:
        super().reset()
        self._growth = Growth(self.kind)

    def __getstate__(self) -> dict[str, Any]:
        """Only the tokens are saved, and not the memory around them, which 0.2.0 called `_rooms`."""
        state = {name: x for name, x in vars(self).items() if name not in ("_keys", "_values", "_growth", "_rooms")}
        return state | {"keys": compact(self._keys), "values": compact(self._values)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)
        self._growth = Growth(self.kind)

    def __deepcopy__(self, memo: dict[int, Any]) -> "GrowingLayer":
        """By way of `__getstate__`, the tokens would be copied twice."""
        twin: GrowingLayer = object.__new__(type(self))
        twin.__dict__.update(copy.deepcopy(vars(self), memo))
        return twin


class GrowingSlidingLayer(GrowingLayer, DynamicSlidingWindowLayer):  # type: ignore[misc]
    pass


def _layers_read_directly(config: PreTrainedConfig) -> Container[int]:
    """Those that a config gives away. Any other is noticed only when it is read, after it has been rounded."""
    if getattr(config, "recurrent_kv_cache_mode", None) == "last_loop":  # Dory, which also checks their type.
        return range(config.n_input_layers, config.n_input_layers + config.n_recurrent_layers)
    return getattr(config, "cross_attention_layers", None) or ()


class Cache(DynamicCache):  # type: ignore[misc]
    """For `past_key_values=`: a `DynamicCache` that does not copy itself for each token.

    `generate` needs none for that, if the model has `attn_implementation="headwise"`.

    Args:
        config: The model's. Sliding layers keep only their window.
        kind: "q8_0" or "q4_0" keeps the keys and values quantized, for heads whose sizes are multiples of 32.
    """

    def __init__(self, config: PreTrainedConfig, kind: Kind | None = None) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"config is a {type(config).__name__}; expected a model's config")
        if kind is not None:
            check_kind(kind)
        super().__init__(config=config)
        self.kind = kind
        if _compat.CACHE_LAYERS.holds():
            self._replace_layers(_layers_read_directly(config.get_text_config(decoder=True)))

    def _replace_layers(self, left: Container[int]) -> None:
        """Layers with a state of their own, such as a hybrid's, stay as they are too."""
        for index, layer in enumerate(self.layers):
            if index in left:
                continue
            if type(layer) is DynamicLayer:
                self.layers[index] = GrowingLayer(self.kind)
            elif type(layer) is DynamicSlidingWindowLayer:
                self.layers[index] = GrowingSlidingLayer(self.kind, sliding_window=layer.sliding_window)
            elif self.kind is not None and isinstance(layer, CacheLayerMixin):
                _tensors.fall_back(f"a cache's {type(layer).__name__} stays transformers' own, and is not quantized")
        if getattr(self, "layer_class_to_replicate", None) is DynamicLayer:
            self.layer_class_to_replicate = functools.partial(GrowingLayer, self.kind)


@_compat.JOIN_CACHES
def _join_unquantized(initialize: Any, cache: Any, /, *args: Any, **kwargs: Any) -> None:
    """Every encoder-decoder reads its cross-attention's layers directly, so they are never quantized."""
    initialize(cache, *args, **kwargs)
    for layer in getattr(getattr(cache, "cross_attention_cache", None), "layers", ()):
        if isinstance(layer, GrowingLayer):
            layer.unquantize()

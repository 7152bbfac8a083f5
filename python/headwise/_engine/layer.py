"""The multi-head layer, and its cache."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .. import _core
from . import hooks, ndarrays
from .blocks import Kind, check_kind
from .frameworks import framework_of
from .options import DIFFERENTIABLE, OptionArguments, Options, collect
from .scalars import as_flag, as_integer, as_number
from .state_dict import read_state_dict

if TYPE_CHECKING:
    from typing_extensions import Unpack

_PROJECTIONS = ("query", "key", "value", "output")
_INPUTS = ("x", "context", "value")


class KVCache:
    """The keys and values that one layer has seen so far. Pass it as `cache=`; `len` counts its tokens.

    After `pickle` or `copy.deepcopy`, it serves a layer with the same settings and the same key and value weights.

    Args:
        kind: One such as "q8_0" keeps them quantized, for heads whose sizes are multiples of 32.
    """

    def __init__(self, kind: Kind | None = None) -> None:
        if kind is not None:
            check_kind(kind)
        self._kind = kind
        self._cache = _core.KVCache() if kind is None else _core.KVCache(kind)
        #: The layer that last used it.
        self._layer: MultiHeadAttention | None = None
        #: In a copy that has not been used yet, that layer's digest. The layer may have been copied too.
        self._layer_digest: bytes | None = None

    @property
    def kind(self) -> Kind | None:
        return self._kind

    def __len__(self) -> int:
        return self._cache.length()

    def __bool__(self) -> bool:
        return True

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens. After `truncate(0)` it can serve any layer and batch."""
        self._cache.truncate(as_integer("length", length))

    def reserve(self, tokens: int) -> None:
        """Make room for `tokens` in all, now or when it is first filled, so that it does not move until it has more."""
        self._cache.reserve(as_integer("tokens", tokens))

    def reorder(self, entries: Iterable[int]) -> None:
        """Entry i of the batch becomes what `entries[i]` was, as in beam search. There may be more or fewer."""
        self._cache.reorder([as_integer("an element of entries", entry) for entry in entries])

    def copy(self) -> "KVCache":
        """A cache that goes its own way from here, as the continuations of a shared prefix do."""
        other = KVCache(self._kind)
        other._cache = _core.KVCache(self._cache)
        other._layer, other._layer_digest = self._layer, self._layer_digest
        return other

    __copy__ = copy

    def __deepcopy__(self, memo: Any) -> "KVCache":
        other = self.copy()
        other._layer_digest = self._digest_of_owner()
        return other

    def __getstate__(self) -> dict[str, Any]:
        return {"kind": self._kind, "tokens": self._cache.save(), "layer_digest": self._digest_of_owner()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        KVCache.__init__(self, state["kind"])
        self._cache.restore(state["tokens"])
        self._layer_digest = state["layer_digest"]

    def _digest_of_owner(self) -> bytes | None:
        return self._layer_digest or (self._layer._digest() if self._layer is not None and len(self) > 0 else None)

    def _offer_to(self, layer: "MultiHeadAttention") -> None:
        """Lets a copy of its layer take a copied cache over. The engine refuses other layers for any other cache."""
        if self._layer_digest is None or len(self) == 0:
            return
        if layer is not self._layer and layer._digest() != self._layer_digest:
            raise ValueError("cache was filled by another layer, with other weights or settings; each needs its own")
        self._cache.disown()


class MultiHeadAttention:
    """Project, split into heads, attend, concatenate, project: all in C++, on NumPy arrays or PyTorch tensors.

    Args:
        embed_dim: The width of `x`.
        num_heads: The number of query heads.
        key_dim: The size of each head's queries and keys; `embed_dim / num_heads` by default.
        value_dim: The size of each head's values; `key_dim` by default.
        kv_heads: The number of key and value heads, a divisor of `num_heads`.
        context_dim, value_input_dim, output_dim: The widths of `context`, `value` and the result.
        use_bias: Whether the four projections have biases.
        dropout: The share of attention weights to drop in calls with `training=True`.
        rotary: Rotary positions. "halves" pairs features as Llama does, and "adjacent" as GPT-J does.
        rotary_dim: How many of each head's first features turn; all by default.
        rotary_base: The base of the rotary frequencies.
        dtype: float32 or float64: the type of the weights and the arithmetic.
        seed: Fixes the first weights, which are Glorot-uniform, with zero biases.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        key_dim: int | None = None,
        value_dim: int | None = None,
        kv_heads: int | None = None,
        context_dim: int | None = None,
        value_input_dim: int | None = None,
        output_dim: int | None = None,
        use_bias: bool = True,
        dropout: float = 0.0,
        rotary: Literal["halves", "adjacent"] | None = None,
        rotary_dim: int | None = None,
        rotary_base: float = 10000.0,
        dtype: DTypeLike = "float32",
        seed: int | None = None,
    ) -> None:
        self.embed_dim = as_integer("embed_dim", embed_dim)
        self.num_heads = as_integer("num_heads", num_heads)
        self.use_bias = as_flag("use_bias", use_bias)
        self.dropout = as_number("dropout", dropout)
        self.dtype = np.dtype(dtype)
        if not 0 <= self.dropout <= 1:
            raise ValueError(f"dropout is {dropout}; expected 0 to 1")
        if self.dtype not in (np.float32, np.float64):
            raise TypeError(f"dtype is {self.dtype}; expected float32 or float64")
        if rotary not in (None, "halves", "adjacent") or (rotary is None and rotary_dim is not None):
            raise ValueError(f"rotary is {rotary!r}; expected 'halves' or 'adjacent', or None without a rotary_dim")
        sizes = {
            "key_dim": key_dim,
            "value_dim": value_dim,
            "kv_heads": kv_heads,
            "context_dim": context_dim,
            "value_input_dim": value_input_dim,
            "output_dim": output_dim,
            "rotary_dim": rotary_dim,
        }
        self._config: dict[str, Any] = {
            "embed_dim": self.embed_dim,
            "num_heads": self.num_heads,
            **{name: None if size is None else as_integer(name, size) for name, size in sizes.items()},
            "use_bias": self.use_bias,
            "rotary": rotary,
            "rotary_base": as_number("rotary_base", rotary_base),
        }
        flags = {"rotary": rotary is not None, "adjacent": rotary == "adjacent", "float64": self.dtype == np.float64}
        self._layer = _core.Layer(self._config | flags, ndarrays.as_seed(seed))
        self._known_digest: bytes | None = None
        self.key_dim = self._layer.weight_shape(0)[1] // self.num_heads
        self.kv_heads = self._layer.weight_shape(1)[1] // self.key_dim
        self.value_dim = self._layer.weight_shape(2)[1] // self.kv_heads

    @classmethod
    def from_torch(cls, state_dict: Mapping[str, Any], num_heads: int, **arguments: Any) -> "MultiHeadAttention":
        """A layer with the weights of a `torch.nn.MultiheadAttention`, or of `q_proj` … `o_proj` linear layers.

        The sizes come from the weights. `arguments`, such as `rotary`, go to the constructor.
        """
        sizes, weights = read_state_dict(state_dict, as_integer("num_heads", num_heads))
        layer = cls(**(sizes | arguments))
        layer.set_weights(weights)
        return layer

    def _parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        for index, projection in enumerate(_PROJECTIONS):
            shapes[f"{projection}_weight"] = self._layer.weight_shape(index)
            if self.use_bias:
                shapes[f"{projection}_bias"] = self._layer.weight_shape(index)[1:]
        return shapes

    def get_weights(self) -> dict[str, NDArray[Any]]:
        """Copies of `query_weight`, `query_bias`, `key_weight`, … `output_bias`. Q = x @ query_weight + query_bias."""
        weights = {name: np.empty(shape, self.dtype) for name, shape in self._parameter_shapes().items()}
        for name, array in weights.items():
            read = self._layer.read_weight if array.ndim == 2 else self._layer.read_bias
            read(_PROJECTIONS.index(name.partition("_")[0]), array)
        return weights

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Replace some or all of the arrays that `get_weights` names. If one is wrong, none is set."""
        shapes = self._parameter_shapes()
        arrays = {}
        for name, array in weights.items():
            if name not in shapes:
                raise ValueError(f"weights has {name!r}; expected only {', '.join(shapes)}")
            arrays[name] = framework_of(name, array).check_input(name, array)
            if tuple(array.shape) != shapes[name]:
                raise ValueError(f"{name} has shape {list(array.shape)}; expected {list(shapes[name])}")
            if "float" not in str(array.dtype):
                raise TypeError(f"{name} has type {array.dtype}; expected floating-point numbers")
        for name, array in arrays.items():
            write = self._layer.set_weight if array.ndim == 2 else self._layer.set_bias
            write(_PROJECTIONS.index(name.partition("_")[0]), array)
        self._known_digest = None

    def _digest(self) -> bytes:
        """A hash of what decides its keys and values. Pickled caches hold it, so it must be computed as it is now."""
        if self._known_digest is None:
            rotary = [self._config[name] for name in ("rotary", "rotary_dim", "rotary_base")]
            digest = hashlib.sha256(repr([self.kv_heads, *rotary]).encode())
            for name, array in self.get_weights().items():
                if name.startswith(("key", "value")):
                    digest.update(array.data)
            self._known_digest = digest.digest()
        return self._known_digest

    def __call__(
        self,
        x: Any,
        context: Any = None,
        value: Any = None,
        *,
        cache: KVCache | None = None,
        return_weights: bool = False,
        training: bool = False,
        **options: "Unpack[OptionArguments]",
    ) -> Any:
        """Attend from `x` to `context`, both `[..., length, width]`. The options are `headwise.attention`'s.

        `context` defaults to `x`, and `value` to `context`. In self-attention the tokens are appended to `cache`,
        and `offset` defaults to its length before. In cross-attention the first call fills it, and later calls
        may leave `context` out. `return_weights` adds `[..., heads, queries, keys]`, without gradients.
        """
        if cache is not None and not isinstance(cache, KVCache):
            raise TypeError(f"cache is a {type(cache).__name__}; expected a headwise.KVCache")
        call = _LayerCall(self, (x, context, value), training, options)
        if cache is None:
            return call.framework.run_layer(call, None, return_weights)
        cache._offer_to(self)
        result = call.framework.run_layer(call, cache, return_weights)
        cache._layer, cache._layer_digest = self, None
        return result

    def vjp(
        self,
        x: Any,
        context: Any = None,
        value: Any = None,
        *,
        training: bool = False,
        **options: "Unpack[OptionArguments]",
    ) -> tuple[Any, Callable[[Any], dict[str, Any]]]:
        """The output, and a function from its gradient to those of the weights, inputs, `bias` and `sinks`, by name."""
        call = _LayerCall(self, (x, context, value), training, options)
        names = [*call.differentiable, *self._parameter_shapes()]
        return call.forward(None, False, record=True), lambda gradient: call.backward(gradient, names)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "config": self._config | {"dropout": self.dropout, "dtype": self.dtype.name},
            "weights": self.get_weights(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        MultiHeadAttention.__init__(self, **state["config"])
        self.set_weights(state["weights"])

    def __repr__(self) -> str:
        sizes = f"key_dim={self.key_dim}, value_dim={self.value_dim}, kv_heads={self.kv_heads}"
        return f"MultiHeadAttention({self.embed_dim}, {self.num_heads}, {sizes})"


class _LayerCall:
    """One call's checked arguments, which its forward and backward passes share."""

    def __init__(
        self, layer: MultiHeadAttention, inputs: tuple[Any, Any, Any], training: bool, options: OptionArguments
    ) -> None:
        self._layer = layer
        self._x = inputs[0]
        self.framework = framework = framework_of("x", self._x)
        given = dict(zip(_INPUTS, inputs, strict=True))
        self._inputs = tuple(
            None if array is None else framework.check_input(name, array) for name, array in given.items()
        )
        if as_flag("training", training):
            options = {"dropout": layer.dropout, **options}
        checked: Options = collect(framework, self._x, options)
        self._options = checked._replace(seed=None if checked.seed is None else int(checked.seed))
        given |= {name: getattr(checked, name) for name in DIFFERENTIABLE}
        self.differentiable = {name: array for name, array in given.items() if array is not None}
        self._tape = _core.LayerTape()

    def forward(self, cache: KVCache | None, return_weights: bool, record: bool = False) -> Any:
        native, framework = self._layer._layer, self.framework
        native_cache = None if cache is None else cache._cache
        weights_shape = native.weights_shape(self._inputs, native_cache)
        output = framework.empty((*self._x.shape[:-1], native.weight_shape(3)[1]), self._x)
        weights = framework.empty(weights_shape, self._x) if as_flag("return_weights", return_weights) else None
        results = [None if array is None else framework.check_input("a result", array) for array in (output, weights)]
        observer = hooks.observer.get()
        on_heads = None if observer is None else observer.layer_hook(self._layer, self._options, record)
        tape = self._tape if record else None
        native.forward(self._inputs, native_cache, self._options, results[0], results[1], tape, on_heads)
        return output if weights is None else (output, weights)

    def backward(self, output_gradient: Any, names: list[str]) -> dict[str, Any]:
        framework = self.framework
        shapes = self._layer._parameter_shapes()
        like_weights = framework.as_array("dtype", np.empty(0, self._layer.dtype), self._x)
        gradients = {
            name: framework.empty(shapes[name], like_weights)
            if name in shapes
            else framework.empty(self.differentiable[name].shape, self.differentiable[name])
            for name in names
        }
        wanted = {name: framework.check_input(name, array) for name, array in gradients.items()}
        upstream = framework.check_input("output_gradient", output_gradient)
        self._layer._layer.backward(self._inputs, self._tape, self._options, upstream, wanted)
        return gradients

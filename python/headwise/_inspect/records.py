"""What one attention layer was given. Maps and statistics are computed from it when they are wanted."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._engine.attention import attention_weights
from .._engine.frameworks import framework_of
from .._engine.options import ARRAYS, TABLE, Options, as_keywords
from .head_stats import head_stats

#: For each option that is an array, by its keyword: its axes after the batch.
_AXES = {TABLE[name].keyword: TABLE[name].axes for name in ARRAYS}
#: Models hide padding with a bias of −10,000, which bfloat16 rounds up, or with a lower one.
_HIDING_BIAS = -9_000
#: What a layer belongs to, in the order that tables group them.
PARTS = ("encoder", "decoder", "cross-attention")


def to_numpy(array: Any) -> Any:
    if not hasattr(array, "detach"):
        return array.view("bfloat16") if getattr(array, "dtype", None) == np.uint16 else array
    return (array.detach().float() if "16" in str(array.dtype) else array.detach()).cpu().numpy()


def copy_of(array: Any, kind: str | None = None) -> NDArray[Any]:
    """In float32 or float64, with an axis for the heads."""
    array = array if kind is None else framework_of("k", array).dequantize(array, kind)
    return np.array(to_numpy(array), np.float64 if "64" in str(array.dtype) else np.float32, ndmin=3)


def _is_seen(option: str, array: NDArray[Any]) -> Any:
    return array if option == "mask" else ~(array < _HIDING_BIAS)


def options_for_weights(weights: NDArray[Any]) -> dict[str, Any]:
    """Options under which any q and k give these weights, `[..., heads, queries, keys]`. They become the bias."""
    options: dict[str, Any] = {"scale": 0.0}
    lacking = 1 - weights.sum(-1, keepdims=True)
    if (lacking > 1e-5).any():  # A sink of 0 then takes what a row lacks.
        weights /= np.maximum(lacking, 1e-7)
        options["sinks"] = np.zeros(weights.shape[-3], weights.dtype)
    with np.errstate(divide="ignore"):
        return options | {"bias": np.log(weights, out=weights)}


@dataclass
class AttentionRecord:
    name: str
    #: [..., heads, length, size]
    q: NDArray[Any]
    k: NDArray[Any]
    #: The keywords of `headwise.attention`, without dropout.
    options: dict[str, Any]
    query_tokens: list[str] | None = None
    key_tokens: list[str] | None = None
    is_cross: bool = False
    silenced: list[int] = field(default_factory=list)
    #: For our own models: the matrices that the queries and the keys were projected from.
    inputs: tuple[NDArray[Any], ...] = ()
    #: Like q, where they are kept. The output is what the model went on with.
    v: NDArray[Any] | None = None
    output: NDArray[Any] | None = None
    #: [..., length]: token ids, where they are known.
    query_ids: NDArray[Any] | None = None
    key_ids: NDArray[Any] | None = None
    #: [..., queries]: False for padding. Self-attention finds that out from its keys.
    given_real_queries: NDArray[Any] | None = None
    #: Of the batch that this is one sample of.
    batch_size: int = 1
    #: Whether cross-attention follows it on the same queries, as in a decoder.
    precedes_cross: bool = False
    #: Whether the model returned only its maps, so that q and k are placeholders.
    has_only_maps: bool = False
    #: The rows and columns of a picture's patches, which are the last of the keys.
    grid: tuple[int, int] | None = None
    #: The key at which the second of a pair of texts begins.
    second_text_start: int | None = None
    #: For each key, whether it follows the one before with no space, where the text is known.
    joined: tuple[bool, ...] | None = None
    #: How many of the keys are a sound's own frames. Any others are the silence that pads it.
    clip_frames: int | None = None

    @classmethod
    def of_call(cls, name: str, q: Any, k: Any, options: Options) -> "AttentionRecord":
        """q and k are as from `copy_of`. Masks and biases, which can be large, are not copied."""
        given = as_keywords(options._replace(dropout=0.0, seed=None, key_kind=None, value_kind=None))
        keywords = {name: to_numpy(value) for name, value in given.items()}
        is_cross = (q.shape[-2] != k.shape[-2] and not options.causal) or any(
            word in name.lower() for word in ("cross", "encdec", "encoder_attn", "multihead_attn")
        )
        return cls(name, q, k, keywords, is_cross=is_cross)

    @property
    def heads(self) -> int:
        return int(max(self.q.shape[-3], self.k.shape[-3]))

    @property
    def queries(self) -> int:
        return int(self.q.shape[-2])

    @property
    def keys(self) -> int:
        return int(self.k.shape[-2])

    @property
    def batch(self) -> tuple[int, ...]:
        return np.broadcast_shapes(self.q.shape[:-3], self.k.shape[:-3])

    @property
    def is_causal(self) -> bool:
        """Also where it is a mask or a bias that keeps every query from the token after it."""
        for name in ("mask", "bias"):
            array: Any = self.options.get(name)
            if self.queries > 1 and np.shape(array)[-2:] == (self.queries, self.queries):
                own, following = (_is_seen(name, np.diagonal(array, step, -2, -1)) for step in (0, 1))
                if own[..., 1:].any() and not (following & own[..., :-1] & own[..., 1:]).any():
                    return True
        return bool(self.options.get("causal"))

    @property
    def part(self) -> str:
        """One of `PARTS`."""
        is_decoder = self.precedes_cross or "decoder" in self.name.lower() or self.is_causal
        return PARTS[2 if self.is_cross else int(is_decoder)]

    def positions(self) -> NDArray[Any]:
        """[..., queries]: where each query stands among the keys."""
        offset = self.options.get("offset")
        first = np.asarray(0 if offset is None else offset)[..., None]
        return np.broadcast_to(first + np.arange(self.queries), (*self.batch, self.queries))

    def real_keys(self) -> NDArray[Any]:
        """[..., keys]: False for a key that is hidden from every query, as padding and a cache's spare room are."""
        real, options = np.ones((*self.batch, self.keys), bool), self.options
        for name in ("mask", "bias"):
            if (array := options.get(name)) is not None:
                seen = _is_seen(name, array)
                seen = seen[(None,) * (3 - seen.ndim)].any(axis=(-3, -2))
                real &= seen.reshape(seen.shape[max(seen.ndim - real.ndim, 0) :])
        if options.get("key_lengths") is not None:
            real &= np.arange(self.keys) < np.asarray(options["key_lengths"])[..., None]
        if options.get("causal"):
            real &= np.arange(self.keys) <= self.positions().max(-1, keepdims=True, initial=-1)
        return real

    def real_queries(self) -> NDArray[Any]:
        """[..., queries]: False for padding."""
        if self.given_real_queries is not None:
            return self.given_real_queries
        if self.is_cross or self.keys == 0:
            return np.ones((*self.batch, self.queries), bool)
        return np.take_along_axis(self.real_keys(), self.positions().clip(0, self.keys - 1), -1)

    def first_keys(self) -> NDArray[Any]:
        """[queries], for one sample: the first real token, which in a packed batch is that of the query's own text."""
        real = np.append(np.flatnonzero(self.real_keys()), -1)
        starts = np.zeros(self.queries, int)
        if (segments := self.options.get("segments")) is not None:
            starts = np.searchsorted(segments, segments[self.positions().clip(0, self.keys - 1)])
        return real[np.searchsorted(real[:-1], starts)]

    def stats(self, **wanted: Any) -> dict[str, Any]:
        """`head_stats` of one sample, in which padding does not count."""
        targets = self.first_keys()[:, None]
        stats = head_stats(self.q, self.k, query_weights=self.real_queries(), targets=targets, **wanted, **self.options)
        if self.grid is not None and not self.is_cross:
            stats["mean_distance"] = self._distances_among_patches(*self.grid)
        return stats | {"first": stats["on_targets"][..., 0]}

    def _distances_among_patches(self, rows: int, columns: int) -> Any:
        """[heads]: in patches, as the crow flies. A class token stands nowhere, so its weights are left out."""
        y, x = np.divmod(np.arange(rows * columns), columns)
        patches, sums = slice(self.keys - len(y), None), np.zeros((2, self.heads))
        for start in range(0, len(y), 256):  # Blocks of queries keep the memory linear.
            block = np.arange(start, min(start + 256, len(y)))
            weights = attention_weights(self.q, self.k, rows=block + patches.start, **self.options)[..., patches]
            distances = np.hypot(y[block, None] - y, x[block, None] - x, dtype=weights.dtype)
            sums += (weights * distances).sum((1, 2)), weights.sum((1, 2))
        return sums[0] / np.maximum(sums[1], 1e-30)

    def without_silence(self) -> "AttentionRecord":
        """One sample, cut to the sound's own frames. The weights keep their values, so rows sum to under 1."""
        if self.clip_frames is None or self.clip_frames == self.keys:
            return self
        queries, keys = self.queries if self.is_cross else self.clip_frames, self.clip_frames
        weights = attention_weights(self.q, self.k, rows=np.arange(queries), **self.options)[..., :keys].copy()
        return replace(
            self,
            q=self.q[:, :queries],
            k=self.k[:, :keys],
            options=options_for_weights(weights),
            query_tokens=self.query_tokens and self.query_tokens[:queries],
            key_tokens=self.key_tokens and self.key_tokens[:keys],
            given_real_queries=self.real_queries()[:queries],
        )

    def sample(self, index: int) -> "AttentionRecord":
        """One entry of the batch, with no batch axes."""
        batch = self.batch
        if not 0 <= index < math.prod(batch):
            raise ValueError(f"sample is {index}, and the batch has {math.prod(batch)}")

        def pick(array: Any, inner_axes: int) -> Any:
            if not isinstance(array, np.ndarray) or array.ndim <= inner_axes:
                return array
            array = array[(0,) * max(array.ndim - inner_axes - len(batch), 0) + (...,)]
            whole = np.broadcast_to(array, (*batch, *array.shape[array.ndim - inner_axes :]))
            place: Any = (*np.unravel_index(index, batch or (1,))[: len(batch)], ...)
            return whole[place]

        options = {name: pick(value, len(_AXES.get(name, ()))) for name, value in self.options.items()}
        axes = {"q": 3, "k": 3, "v": 3, "output": 3, "query_ids": 1, "key_ids": 1, "given_real_queries": 1}
        arrays = {name: pick(getattr(self, name), count) for name, count in axes.items()}
        return replace(self, options=options, batch_size=math.prod(batch), **arrays)

    def head(self, index: int) -> "AttentionRecord":
        """One head of one sample."""

        def pick(array: Any, inner_axes: int) -> Any:
            if not isinstance(array, np.ndarray) or array.ndim < inner_axes:
                return array
            return array[index * len(array) // self.heads][None]

        by_head = {name: pick(self.options.get(name), len(axes)) for name, axes in _AXES.items() if "heads" in axes}
        return replace(self, q=pick(self.q, 3), k=pick(self.k, 3), options=self.options | by_head)


def attention_nodes(model: _core.Model) -> dict[int, dict[str, Any]]:
    """A model's attention layers in order, by their place in its graph.

    Each gets a `title`: its layer's name in the summary and, if that has several, which of them it is.
    """
    nodes = {index: node for index, node in enumerate(model.graph()["nodes"]) if node["op"] == "attention"}
    stacks = {node["layer"] for node in nodes.values() if node["block"]}
    decoders = {node["layer"] for node in nodes.values() if node["block"] is not None and len(node["inputs"]) > 1}
    for node in nodes.values():
        node["title"] = node["layer"]
        if node["layer"] in stacks:
            node["title"] += f".block_{node['block'] + 1}"
        if node["layer"] in decoders:
            node["title"] += ".cross_attention" if len(node["inputs"]) > 1 else ".self_attention"
    return nodes


class ModelRun:
    """One of our models on a text or some arrays. A sample runs again when its layers are wanted."""

    def __init__(self, model: _core.Model, given: str | dict[str, Any]) -> None:
        self.model, self._given = model, given
        self._nodes, self._language = model.graph()["nodes"], model.language()

    @cached_property
    def sample_count(self) -> int:
        return 1 if isinstance(self._given, str) else self.model.observe_data(self._given, 0)[2]

    def layers(self, sample: int) -> list[AttentionRecord]:
        model, given, nodes = self.model, self._given, self._nodes
        if isinstance(given, str) and sample != 0:
            raise ValueError(f"sample is {sample}, and a text is only one")
        calls, ids, _ = model.observe_text(given) if isinstance(given, str) else model.observe_data(given, sample)

        def tokens(stream: int, length: int) -> list[str] | None:
            names = (self._language["target" if stream else "source"] or {}).get("tokens", [])
            return [names[token] if token < len(names) else str(token) for token in ids[stream][:length]] or None

        def real(node: dict[str, Any], stream: int, length: int) -> NDArray[Any] | None:
            return None if node["padding"] is None else np.array(ids[stream][:length]) != 0

        layers: list[AttentionRecord] = []
        titles = {index: node["title"] for index, node in attention_nodes(model).items()}
        for index, q, k, v, output, queries, keys, x, context in calls:
            node = nodes[index]
            options = {
                "causal": node["causal"],
                "offset": 0,
                "window": node["window"] and (node["window"] - 1,) * 2,
                "mask": real(nodes[node["inputs"][-1]], keys, k.shape[1]),
            }
            labels = tokens(queries, q.shape[1]), tokens(keys, k.shape[1])
            record = AttentionRecord(titles[index], q, k, options, *labels, is_cross=len(node["inputs"]) > 1)
            record.inputs, record.v, record.output = (x[0], context[0]), v, output
            record.given_real_queries = real(nodes[node["inputs"][0]], queries, q.shape[1])
            if record.is_cross and layers and layers[-1].queries == record.queries:
                layers[-1].precedes_cross = nodes[calls[len(layers) - 1][0]]["layer"] == node["layer"]
            layers.append(record)
        return layers

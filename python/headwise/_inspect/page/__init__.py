"""The page that shows a model's heads. It is one file, and loads nothing."""

import base64
import html
import io
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..._engine.attention import attention_weights
from ..._io.plots import colour_scale
from ..head_stats import MEANS
from ..media import FRAMES_PER_SECOND, Media
from ..records import AttentionRecord
from ..rollout import Rollout

#: A head of up to this many tokens squared keeps every weight.
_FULL_SIDE = 256
_MOST_CHOSEN_WEIGHTS = 2**26
#: The largest weights that the rows of all longer heads keep between them, and each row's least and most.
_TOP_BUDGET, _LEAST_TOP, _MOST_TOP = 1_800_000, 2, 32

templates = jinja2.Environment(
    loader=jinja2.PackageLoader("headwise._inspect", "page"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)


@dataclass
class Page:
    html: str = field(repr=False)

    def _repr_html_(self) -> str:
        """In a frame, its styles and script stay apart from the notebook's."""
        source = html.escape(self.html)
        style = "width:100%;height:960px;border:0"
        return f'<iframe srcdoc="{source}" sandbox="allow-scripts" title="Attention heads" style="{style}"></iframe>'


def png_address(content: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(content).decode()


def label(
    layers: list[AttentionRecord], tokens: Sequence[str] | None, target_tokens: Sequence[str] | None
) -> list[AttentionRecord]:
    """Gives each side of a layer the tokens of its length. Where both fit, a decoder's own take the target's."""
    given = {"tokens": tokens, "target_tokens": target_tokens}
    lengths = {length for layer in layers for length in (layer.queries, layer.keys)}
    for name, labels in given.items():
        if labels is not None and (isinstance(labels, str) or len(labels) not in lengths):
            raise ValueError(
                f"{name} has length {len(labels)}; expected a list of {' or '.join(map(str, sorted(lengths)))} strings"
            )

    def choose(length: int, prefers_target: bool) -> list[str] | None:
        choices = (target_tokens, tokens) if prefers_target else (tokens, target_tokens)
        fitting = (labels for labels in choices if labels is not None and len(labels) == length)
        return next((list(map(str, labels)) for labels in fitting), None)

    labelled = []
    for layer in layers:
        decodes = "decoder" in layer.name.lower()
        queries = choose(layer.queries, decodes or layer.is_cross) or layer.query_tokens
        keys = choose(layer.keys, decodes and not layer.is_cross) or layer.key_tokens
        labelled.append(replace(layer, query_tokens=queries, key_tokens=keys))
    return labelled


def _packed(array: NDArray[Any], dtype: str) -> str:
    """The bytes of each significance lie together, which compresses better."""
    values = np.ascontiguousarray(array, dtype)
    planes = values.reshape(-1, 1).view(np.uint8).T
    return base64.b64encode(zlib.compress(planes.tobytes(), 4)).decode()


def _is_short(layer: AttentionRecord) -> bool:
    return layer.queries * layer.keys <= _FULL_SIDE**2


def _describe(number: int, layer: AttentionRecord, top: int, chosen: set[tuple[int, int]]) -> dict[str, Any]:
    """One layer as the page's script reads it. A long head that is not `chosen` keeps `top` weights in each row."""
    is_short = _is_short(layer)
    stats = layer.stats(pooled=64 if is_short else 128, top=None if is_short else top)
    heads = []
    for index in range(layer.heads):
        head: dict[str, Any] = {
            "stats": {name: float(stats[name][index]) if np.isfinite(stats[name][index]) else None for name in MEANS},
            "silenced": index in layer.silenced,
            # The fourth root keeps small weights apart in a byte.
            "pooled": _packed(np.nan_to_num(stats["pooled"][index]).clip(0, 1) ** 0.25 * 255 + 0.5, "u1"),
        }
        if is_short or (number, index) in chosen:
            one = layer.head(index)
            head["full"] = _packed(attention_weights(one.q, one.k, **one.options), "<f2")
        else:
            head["topWeights"] = _packed(stats["top_weights"][index], "<f2")
            head["topKeys"] = _packed(stats["top_keys"][index], "<i4")
        heads.append(head)
    sizes = {"queries": layer.queries, "keys": layer.keys, "pooledShape": stats["pooled"].shape[-2:]}
    return {"name": layer.name, "cross": layer.is_cross, "first": int(layer.first_keys()[0]), "heads": heads, **sizes}


def _picture(picture: Image.Image) -> str:
    content = io.BytesIO()
    picture.resize((448, 448)).save(content, "png")
    return png_address(content.getvalue())


def render(
    title: str, layers: list[AttentionRecord], chosen: set[tuple[int, int]], media: Media, rolled: Rollout | None
) -> Page:
    weights = sum(layers[number].queries * layers[number].keys for number, _ in chosen)
    if weights > _MOST_CHOSEN_WEIGHTS:
        raise ValueError(f"the chosen heads have {weights:,} weights, and a page's limit is {_MOST_CHOSEN_WEIGHTS:,}")
    long_rows = sum(layer.heads * layer.queries for layer in layers if not _is_short(layer))
    top = min(max(_TOP_BUDGET // max(long_rows, 1), _LEAST_TOP), _MOST_TOP)
    # Layers share their texts. Each is its tokens, or just their number.
    texts: dict[tuple[str, ...] | int, int] = {}
    described: list[dict[str, Any]] = []
    for number, layer in enumerate(layers):
        query_text = texts.setdefault(tuple(layer.query_tokens or ()) or layer.queries, len(texts))
        key_text = texts.setdefault(tuple(layer.key_tokens or ()) or layer.keys, len(texts))
        described.append(_describe(number, layer, top, chosen) | {"queryText": query_text, "keyText": key_text})
    data: dict[str, Any] = {
        "layers": described,
        "texts": list(texts),
        "top": top,
        "colours": colour_scale(),
        "picture": None if media.picture is None else _picture(media.picture),
        "sound": None
        if media.loudness is None
        else {"rate": FRAMES_PER_SECOND, "loudness": media.loudness.astype(float).round(2).tolist()},
        "rollout": None,
    }
    if rolled is not None:
        source = next((layer for layer in described if layer["cross"]), described[0])
        data["rollout"] = {
            "shares": [float(f"{share:.4g}") for share in np.nan_to_num(rolled.shares)],
            "position": rolled.position,
            "queryText": described[-1]["queryText"],
            "keyText": source["keyText"],
            "first": source["first"],
        }
    heads = sum(layer.heads for layer in layers)
    is_pooled = any("full" not in head for layer in described for head in layer["heads"])
    return Page(templates.get_template("heads.html").render(title=title, data=data, heads=heads, is_pooled=is_pooled))

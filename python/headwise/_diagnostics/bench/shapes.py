"""The problems that are timed."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray


def spelled(batch: int, heads: int, kv_heads: int, queries: int | str, keys: int | str, size: int) -> str:
    """As `--shape` takes it."""
    lengths = keys if queries == keys else f"{queries}x{keys}"
    return f"{batch},{heads}{'' if heads == kv_heads else f'/{kv_heads}'},{lengths},{size}"


@dataclass(frozen=True)
class Shape:
    name: str
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    size: int
    causal: bool = False
    #: How many keys each causal query sees, itself included.
    window: int | None = None
    #: Headwise gets the window as a dense mask, as the peers do.
    dense_mask: bool = False
    #: q, k and v are views of one [batch, length, 3, heads, size] projection.
    packed: bool = False
    #: A mask hides up to half of each entry's keys, at the end.
    padded: bool = False
    #: One channel of v is so many times the rest, which makes many rows too inaccurate in 16-bit products.
    outlier: float = 1.0
    dtype: str = "float32"
    backward: bool = False
    dropout: float = 0.0
    device: str = "cpu"

    def __str__(self) -> str:
        return spelled(self.batch, self.heads, self.kv_heads, self.queries, self.keys, self.size)

    @property
    def needs_torch(self) -> bool:
        return self.backward or self.dtype == "bfloat16"

    @property
    def key_lengths(self) -> NDArray[np.int64]:
        return self.keys - np.arange(self.batch) * self.keys // (2 * self.batch)

    @property
    def operations(self) -> float:
        seen = (
            np.arange(self.queries) + self.keys - self.queries + 1 if self.causal else np.full(self.queries, self.keys)
        )
        if self.padded:
            seen = np.minimum(seen, self.key_lengths[:, None])
        pairs = (1 if self.padded else self.batch) * int(seen.clip(0, self.window or self.keys).sum())
        return 4.0 * self.heads * pairs * self.size * (3.5 if self.backward else 1)

    @property
    def cache_bytes(self) -> int:
        element = {"float64": 8, "float32": 4}.get(self.dtype, 2)
        return 2 * self.batch * self.kv_heads * self.keys * self.size * element


def parse_shape(text: str) -> Shape:
    """Reads what `str(shape)` writes."""
    try:
        batch, heads, length, size = text.lower().split(",")
        query_heads, _, kv_heads = heads.partition("/")
        queries, _, keys = length.partition("x")
        sizes = [int(part) for part in (batch, query_heads, kv_heads or query_heads, queries, keys or queries, size)]
    except ValueError:
        raise ValueError(
            f"--shape is {text!r}; expected BATCH,HEADS[/KV_HEADS],[QUERIESx]KEYS,SIZE, such as 1,32/8,2048,128"
        ) from None
    if min(sizes) < 1 or sizes[1] % sizes[2]:
        raise ValueError(f"--shape is {text!r}; expected positive sizes, with key heads that divide the heads")
    return Shape("Your shape", sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5])


def named(name: str, text: str, causal: bool = False) -> Shape:
    return replace(parse_shape(text), name=name, causal=causal)


PREFILL = (
    named("BERT short", "8,12,128,64"),
    named("BERT long", "2,12,512,64"),
    named("ViT", "8,12,197,64"),
    named("MiniLM", "32,12,64,32"),
    named("Whisper", "1,8,1500,64"),
    named("GPT-2", "1,12,1024,64", causal=True),
    named("Granite 3B", "1,32,1024,80", causal=True),
    named("Granite 8B", "1,32/8,2048,128", causal=True),
    named("Shifted copy", "64,4,20,16"),
)
#: Sizes that no tile fits, and uses that the other tables leave out.
AWKWARD = (
    named("Odd length", "3,12,77,64", causal=True),
    named("Odd length", "2,6,1025,64"),
    named("Size 40", "2,8,1024,40"),
    named("Size 72", "2,16,256,72"),
    named("Size 96", "1,16,777,96", causal=True),
    named("Size 256", "1,8/4,1024,256", causal=True),
    named("One head", "1,1,1024,512"),
    named("One short head", "1,1,100,64"),
    named("Cross, few keys", "2,8,4096x77,40"),
    named("Cross, few queries", "4,8,50x1500,64"),
    *(named(f"{count} queries", f"1,12,{count}x4096,64") for count in (2, 5, 9, 16)),
    named("4 grouped queries", "1,32/8,4x4096,128", causal=True),
    replace(named("Padded batch", "16,12,128,64"), padded=True),
)
_LONG_CACHES = (named("Grouped", "1,32/8,1x16384,128"), named("Multi-query", "1,48/1,1x8192,128"))
_WINDOW = replace(named("Window of 256", "1,8,4096,64", causal=True), window=256)
#: Calls so small that the time in Python shows.
_TINY = tuple(named("Forward", x) for x in ("1,1,8,16", "1,12,1x16,64", "1,4,16,32", "1,12,1x300,72", "4,8,5x77,40"))

TABLES: dict[str, tuple[Shape, ...]] = {
    "prefill": PREFILL,
    "packed": tuple(replace(shape, packed=True) for shape in PREFILL),
    "bfloat16": tuple(replace(shape, dtype="bfloat16") for shape in PREFILL),
    "float16": tuple(replace(shape, dtype="float16") for shape in PREFILL),
    "hard": tuple(
        replace(shape, name=f"{shape.name}, {dtype}, {outlier}×", dtype=dtype, outlier=outlier)
        for dtype in ("bfloat16", "float16")
        for outlier in (10, 100)
        for shape in (PREFILL[1], PREFILL[5])
    ),
    "decode": (
        *_LONG_CACHES,
        *(replace(shape, name=f"{shape.name}, bf16", dtype="bfloat16") for shape in _LONG_CACHES),
        named("Short cache", "1,12,1x128,64"),
    ),
    "awkward": AWKWARD,
    "window": (_WINDOW, replace(_WINDOW, name="The same as a mask", dense_mask=True)),
    "training": tuple(replace(shape, backward=True) for shape in PREFILL),
    "bfloat16-training": tuple(replace(shape, backward=True, dtype="bfloat16") for shape in PREFILL),
    "dropout": tuple(replace(shape, backward=True, dropout=0.1) for shape in PREFILL),
    "tiny": (*_TINY, *(replace(shape, name="With backward", backward=True) for shape in _TINY)),
}


def _on_gpu(name: str, text: str, causal: bool = False) -> Shape:
    return replace(named(name, text, causal), dtype="bfloat16", device="cuda")


#: 16,384 tokens of width 2,048 in each.
_DENSE = (
    *(
        _on_gpu("Causal" if causal else "Full", f"{16384 // length},{2048 // size},{length},{size}", causal)
        for size in (64, 128)
        for length in (1024, 4096, 16384)
        for causal in (False, True)
    ),
    _on_gpu("Granite 8B", "4,32/8,4096,128", causal=True),
)

GPU_TABLES: dict[str, tuple[Shape, ...]] = {
    "prefill": _DENSE,
    "training": tuple(replace(shape, backward=True) for shape in _DENSE),
    "decode": (
        _on_gpu("Grouped", "1,32/8,1x32768,128"),
        _on_gpu("Grouped, batched", "32,32/8,1x8192,128"),
        _on_gpu("Multi-query", "32,48/1,1x8192,128"),
    ),
    "window": (replace(_on_gpu("Window of 1,024 as a mask", "1,16,16384,128", True), window=1024, dense_mask=True),),
    "dropout": (replace(_DENSE[-1], backward=True, dropout=0.1),),
}

"""GGUF files with the shapes of well-known models, a few of their layers, and random weights."""

import math
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from headwise import quantize


@dataclass(frozen=True)
class Decoder:
    width: int
    heads: int
    key_heads: int
    head_size: int
    hidden: int
    words: int
    layers: int
    #: The layers that the file has. It has the same share of the words, so the output's product keeps its weight.
    kept: int
    experts: int = 0

    @property
    def kept_words(self) -> int:
        return self.words * self.kept // self.layers // 32 * 32


DECODERS = {
    "Qwen2.5-0.5B": Decoder(896, 14, 2, 64, 4864, 151936, 24, kept=6),
    "Llama-3.2-1B": Decoder(2048, 32, 8, 64, 8192, 128256, 16, kept=2),
    "Llama-3.1-8B": Decoder(4096, 32, 8, 128, 14336, 128256, 32, kept=1),
    "Qwen3-30B-A3B": Decoder(2048, 32, 4, 128, 768, 151936, 48, kept=1, experts=128),
}
_USED_EXPERTS = 8


def _weights(random: np.random.Generator, *shape: int) -> np.ndarray:
    return random.standard_normal(shape, np.float32) / math.sqrt(shape[-1])


def _finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_decoder(path: Path, shape: Decoder) -> None:
    """In Q4_0, as a Llama."""
    writer, random, width = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0), shape.width
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(shape.kept_words)
    writer.add_context_length(1 << 20)
    writer.add_block_count(shape.kept)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.key_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(1e-5)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(_USED_EXPERTS)

    def add(name: str, rows: int, columns: int, copies: int = 0) -> None:
        blocks = quantize(_weights(random, rows, columns), "q4_0").data
        blocks = np.repeat(blocks[None], copies, 0) if copies else blocks
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType.Q4_0)

    add("token_embd", shape.kept_words, width)
    writer.add_tensor("output_norm.weight", np.ones(width, np.float32))
    for layer in (f"blk.{index}" for index in range(shape.kept)):
        for name, heads in (("q", shape.heads), ("k", shape.key_heads), ("v", shape.key_heads)):
            add(f"{layer}.attn_{name}", heads * shape.head_size, width)
        add(f"{layer}.attn_output", width, shape.heads * shape.head_size)
        for name, sizes in (
            ("gate", (shape.hidden, width)),
            ("up", (shape.hidden, width)),
            ("down", (width, shape.hidden)),
        ):
            add(f"{layer}.ffn_{name}{'_exps' if shape.experts else ''}", *sizes, shape.experts)
        if shape.experts:
            writer.add_tensor(f"{layer}.ffn_gate_inp.weight", _weights(random, shape.experts, width))
        for part in ("attn", "ffn"):
            writer.add_tensor(f"{layer}.{part}_norm.weight", np.ones(width, np.float32))
    _finish(writer)


def write_vision_encoder(path: Path, side: int, layers: int, text_width: int) -> None:
    """Gemma 3's SigLIP in float16, for pictures of `side` × `side` patches of 14 pixels."""
    width, hidden, patch = 1152, 4304, 14
    writer, random = gguf.GGUFWriter(path, "clip"), np.random.default_rng(0)
    writer.add_string("clip.projector_type", "gemma3")
    for flag in ("has_vision_encoder", "use_gelu"):
        writer.add_bool(f"clip.{flag}", True)
    sizes = {"embedding_length": width, "feed_forward_length": hidden, "block_count": layers, "patch_size": patch}
    sizes |= {"projection_dim": text_width, "attention.head_count": 16, "image_size": side * patch}
    for name, size in sizes.items():
        writer.add_uint32(f"clip.vision.{name}", size)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for name in ("mean", "std"):
        writer.add_array(f"clip.vision.image_{name}", [0.5] * 3)

    def add(name: str, weight: np.ndarray) -> None:
        writer.add_tensor(f"{name}.weight", weight.astype(np.float16 if weight.ndim == 2 else np.float32))
        writer.add_tensor(f"{name}.bias", np.zeros(len(weight), np.float32))

    add("v.patch_embd", _weights(random, width, 3 * patch * patch).reshape(width, 3, patch, patch))
    add("v.post_ln", np.ones(width))
    writer.add_tensor("v.position_embd.weight", _weights(random, side * side, width))
    writer.add_tensor("mm.input_projection.weight", _weights(random, width, text_width).astype(np.float16))
    writer.add_tensor("mm.soft_emb_norm.weight", np.ones(width, np.float32))
    for layer in (f"v.blk.{index}" for index in range(layers)):
        for name in ("q", "k", "v", "out"):
            add(f"{layer}.attn_{name}", _weights(random, width, width))
        add(f"{layer}.ffn_up", _weights(random, hidden, width))
        add(f"{layer}.ffn_down", _weights(random, width, hidden))
        for name in ("ln1", "ln2"):
            add(f"{layer}.{name}", np.ones(width))
    _finish(writer)

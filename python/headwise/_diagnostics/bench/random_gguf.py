"""A GGUF file with the shape of SmolLM2-135M in Q8_0, random weights and no tokenizer."""

from pathlib import Path

import gguf
import numpy as np

from ..._engine.quantized import quantize

_WORDS, _WIDTH, _HIDDEN, _HEADS, _KEY_HEADS = 49152, 576, 1536, 9, 3


def write_random_model(path: Path, layers: int = 30) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(_WORDS)
    writer.add_context_length(1 << 20)
    writer.add_block_count(layers)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_HIDDEN)
    writer.add_head_count(_HEADS)
    writer.add_head_count_kv(_KEY_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    random = np.random.default_rng(0)

    def add_matrix(name: str, rows: int, columns: int) -> None:
        numbers = random.standard_normal((rows, columns), np.float32) * 0.02
        writer.add_tensor(f"{name}.weight", quantize(numbers).data, raw_dtype=gguf.GGMLQuantizationType.Q8_0)

    key_width = _WIDTH // _HEADS * _KEY_HEADS
    outputs = {"attn_q": _WIDTH, "attn_k": key_width, "attn_v": key_width, "attn_output": _WIDTH}
    add_matrix("token_embd", _WORDS, _WIDTH)
    for layer in range(layers):
        for name, rows in (outputs | {"ffn_gate": _HIDDEN, "ffn_up": _HIDDEN}).items():
            add_matrix(f"blk.{layer}.{name}", rows, _WIDTH)
        add_matrix(f"blk.{layer}.ffn_down", _WIDTH, _HIDDEN)
    for name in ("output", *(f"blk.{layer}.{part}" for layer in range(layers) for part in ("attn", "ffn"))):
        writer.add_tensor(f"{name}_norm.weight", np.ones(_WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

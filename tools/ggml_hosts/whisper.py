"""Writes a Whisper model of transformers in whisper.cpp's format."""

import json
import struct
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from transformers import WhisperFeatureExtractor
from transformers.convert_slow_tokenizer import bytes_to_unicode

#: Parts of transformers' names, and whisper.cpp's, in the order in which they are replaced.
_NAMES = {
    "model.": "",
    "layers.": "blocks.",
    "self_attn_layer_norm": "attn_ln",
    "encoder_attn_layer_norm": "cross_attn_ln",
    "final_layer_norm": "mlp_ln",
    "encoder.layer_norm": "encoder.ln_post",
    "decoder.layer_norm": "decoder.ln",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
    "embed_positions.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
}
_SIZES = (
    *("vocab_size", "max_source_positions", "d_model", "encoder_attention_heads", "encoder_layers"),
    *("max_target_positions", "d_model", "decoder_attention_heads", "decoder_layers", "num_mel_bins"),
)


def _integers(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}i", *numbers)


def write_model(path: Path, name: str = "openai/whisper-tiny") -> None:
    folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))
    config, words = (json.loads((folder / file).read_bytes()) for file in ("config.json", "vocab.json"))
    filters = WhisperFeatureExtractor.from_pretrained(folder).mel_filters.T.astype(np.float32)
    parts = [b"lmgg", _integers(*(config[size] for size in _SIZES), 1), _integers(*filters.shape), filters.tobytes()]
    parts.append(_integers(len(words)))
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    for word in sorted(words, key=words.get):
        parts += [_integers(len(word)), bytes(map(byte_of.__getitem__, word))]
    for key, numbers in load_file(folder / "model.safetensors").items():
        for old, new in _NAMES.items():
            key = key.replace(old, new)
        is_narrow = numbers.ndim > 1 and "positional" not in key
        shape = (1, len(numbers)) if "conv" in key and numbers.ndim == 1 else numbers.shape[::-1]
        parts += [_integers(len(shape), len(key), is_narrow, *shape), key.encode()]
        parts.append(numbers.astype(np.float16 if is_narrow else np.float32).tobytes())
    path.write_bytes(b"".join(parts))

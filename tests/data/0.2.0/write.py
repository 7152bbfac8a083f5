"""How release 0.2.0 wrote the file beside this one. Never write it again: a later release adds its own folder."""

import pickle
from pathlib import Path

import torch
import transformers

import headwise.transformers

torch.manual_seed(0)
sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "head_dim": 32}
config = transformers.Gemma2Config(**sizes, num_attention_heads=1, num_key_value_heads=1, sliding_window=4)
states = torch.randn(2, 1, 1, 7, 32)
caches = {kind: headwise.transformers.Cache(config, kind) for kind in (None, "q8_0")}
with torch.no_grad():
    for cache in caches.values():
        for layer in (0, 1):
            cache.update(*states[..., :5, :], layer)
            cache.update(*states[..., 5:6, :], layer)
Path(__file__).with_name("caches.pickle").write_bytes(pickle.dumps({"states": states, "caches": caches}))

"""Attention, its weights and a generating layer, with NumPy alone."""

import numpy as np

import headwise

random = np.random.default_rng(0)
q = random.standard_normal((1, 8, 4096, 64), np.float32)
k, v = random.standard_normal((2, 1, 2, 4096, 64), np.float32)

output = headwise.attention(q, k, v, causal=True, window=(255, 0))
last_row = headwise.attention_weights(q, k, rows=[-1], causal=True, window=(255, 0))
print(f"Output {output.shape}; the last query attends to {np.count_nonzero(last_row[0, 0])} keys")

layer = headwise.MultiHeadAttention(256, 8, kv_heads=2, rotary="halves", seed=0)
cache = headwise.KVCache()
tokens = random.standard_normal((1, 10, 256), np.float32)
for _ in range(5):
    tokens = layer(tokens, cache=cache, causal=True)[:, -1:]
print(f"The cache holds {len(cache)} tokens")

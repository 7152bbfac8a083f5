"""How release 0.2.0 wrote objects.pickle. Never write it again: a later release adds its own folder."""

import io
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import torch

import headwise
import headwise.torch


def twice(x):
    return headwise.torch.scaled_dot_product_attention(x, x, headwise.attention(x, x, x, causal=True))


torch.manual_seed(0)
x, layer = torch.randn(3, 1, 32), headwise.torch.MultiheadAttention(4, 2).eval()
tokens, steps = x[..., :4].clone(), []
with headwise.capture(layer, values=True) as captured:
    layer(tokens, tokens, tokens)
with headwise.profile(io.StringIO()) as profile:
    layer(tokens, tokens, tokens)
model = headwise.Model("network A { input: (6, 8) layers: GlobalAveragePooling1D() Output(3) }")
model.train((np.zeros((4, 6, 8), np.float32), np.zeros(4, int)), epochs=1, on_step=steps.append)
objects = {
    "x": x,
    "quantized": [headwise.quantize(given, kind) for given in (x, x.numpy()) for kind in ("q8_0", "q4_0")],
    "traced": (torch.fx.symbolic_trace(twice), twice(x)),
    "function": partial(headwise.attention, causal=True),
    "layer": layer,
    "capture": captured,
    "stats": captured.stats(),
    "effects": headwise.patch(layer, lambda result: result[0].sum(), (tokens, tokens, tokens)),
    "profile": (profile, str(profile)),
    "step": steps[0],
}
Path(__file__).with_name("objects.pickle").write_bytes(pickle.dumps(objects))

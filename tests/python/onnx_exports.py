"""Small transformers models with random weights, as either of PyTorch's exporters writes them."""

import io
import warnings

import numpy as np
import onnx
import torch
import transformers

_WIDE = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1}
_WORDS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def _text(batch, length, left=False):
    lengths = torch.tensor([length, 3, length - 2])[:batch, None]
    mask = (torch.arange(length) < lengths).long()
    return {"input_ids": torch.randint(3, 50, (batch, length)), "attention_mask": mask.flip(1) if left else mask}


def _with_cache(batch, length):
    given = _text(batch, length, left=True)
    past = length // 3
    keys, values = torch.randn(2, batch, 2, past, 8)
    return given | {"input_ids": given["input_ids"][:, past:].clone(), "keys": keys.clone(), "values": values.clone()}


def _with_decoder(inputs):
    def both(batch, length):
        return inputs(batch, length) | {f"decoder_{name}": x for name, x in _text(batch, length // 2).items()}

    return both


#: The class, its configuration, its inputs for a batch and a length, and its attention blocks.
MODELS = {
    "BERT": ("BertModel", _WIDE | _WORDS, _text, 1),
    "MPNet": ("MPNetModel", _WIDE | _WORDS, _text, 1),
    "ModernBERT": (
        "ModernBertModel",
        _WIDE | _WORDS | {"num_hidden_layers": 2, "local_attention": 8, "cls_token_id": 1, "sep_token_id": 2},
        _text,
        2,
    ),
    "cross-encoder": ("BertForSequenceClassification", _WIDE | _WORDS, _text, 1),
    "ViT": (
        "ViTModel",
        _WIDE | {"image_size": 32, "patch_size": 8},
        lambda batch, _: {"pixel_values": torch.randn(batch, 3, 32, 32)},
        1,
    ),
    "Whisper": (
        "WhisperModel",
        _WORDS
        | {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 20, "decoder_start_token_id": 1}
        | {
            f"{side}_{name}": size
            for side in ("encoder", "decoder")
            for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 32))
        },
        _with_decoder(lambda batch, _: {"input_features": torch.randn(batch, 8, 40)}),
        3,
    ),
    "T5": (
        "T5Model",
        _WORDS | {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4},
        _with_decoder(_text),
        3,
    ),
    "Llama": ("LlamaModel", _WIDE | _WORDS | {"num_key_value_heads": 2}, _with_cache, 1),
}
_FIXED_LENGTH = ("pixel_values", "input_features")


class _Flat(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors):
        given = dict(zip(self.names, tensors, strict=True))
        if "keys" not in given:
            return self.model(**given)[0]
        cache = transformers.DynamicCache()
        cache.update(given.pop("keys"), given.pop("values"), 0)
        layer = cache.layers[0]
        layer.keys, layer.values = tensors[-2:]
        return self.model(**given, past_key_values=cache)[0], layer.keys, layer.values


def feeds(name, batch, length):
    return {key: np.ascontiguousarray(value) for key, value in MODELS[name][2](batch, length).items()}


def export(name, implementation, dynamo, opset=None, **changes):
    kind, settings, inputs, _ = MODELS[name]
    model_class = getattr(transformers, kind)
    config = model_class.config_class(**settings | changes, attn_implementation=implementation, use_cache=False)
    model = model_class(config).eval()
    for weight in model.parameters():  # Or attention is nearly uniform, and a wrong one would pass.
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.3)
    given = inputs(2, 16)
    axes = {key: [0] if key in _FIXED_LENGTH else [0, 2 if tensor.ndim == 4 else 1] for key, tensor in given.items()}
    arguments = (_Flat(model, list(given)).eval(), tuple(given.values()))
    common = {"input_names": list(given), "opset_version": opset or 18, "dynamo": dynamo}
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        if dynamo:
            shapes = tuple(dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in axes.values())
            return torch.onnx.export(*arguments, dynamic_shapes=(shapes,), verbose=False, **common).model_proto
        file = io.BytesIO()
        named = {key: {axis: f"{key}_{axis}" for axis in own} for key, own in axes.items()}
        torch.onnx.export(*arguments, file, dynamic_axes=named, **common)
        return onnx.load_from_string(file.getvalue())

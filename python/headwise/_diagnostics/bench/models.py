"""Whole layers and models, against their stock attention."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from ..._engine.layer import MultiHeadAttention
from .workload import OURS, Workload


def layer_workloads() -> Iterator[Workload]:
    batch, length, width, heads = 8, 128, 512, 8
    torch.manual_seed(0)
    stock = torch.nn.MultiheadAttention(width, heads, batch_first=True).eval()
    ours = MultiHeadAttention.from_torch(stock.state_dict(), heads)
    x = torch.randn(batch, length, width)
    contenders: dict[str, Callable[[], Any]] = {
        OURS: partial(ours, x),
        "nn.MultiheadAttention": torch.inference_mode()(lambda: stock(x, x, x, need_weights=False)[0]),
    }
    operations = batch * length * width * (8.0 * width + 4 * length)
    yield Workload("Whole layer", f"{batch},{heads},{length},{width // heads}", contenders, operations=operations)


def smollm2_config() -> Any:
    import transformers

    return transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=16384,
        tie_word_embeddings=True,
    )


def model_workloads() -> Iterator[Workload]:
    """A model with the shape of SmolLM2-135M and random weights."""
    import transformers

    from ...transformers import Cache

    config = smollm2_config()
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).eval()
    tokens = torch.randint(config.vocab_size, (1, 8192))
    cache_keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    @torch.inference_mode()
    def run(implementation: str, length: int, cache: Any = None) -> Any:
        model.config._attn_implementation = implementation
        return model(tokens[:, :length], use_cache=cache is not None, logits_to_keep=1, **{cache_keyword: cache}).logits

    def generate_one(implementation: str, cache: Any, depth: int) -> Any:
        if cache.get_seq_length() == depth + 32:
            cache.crop(-32)
        return run(implementation, 1, cache)

    for length in (128, 8192):
        contenders: dict[str, Callable[[], Any]] = {
            OURS: partial(run, "headwise", length),
            "sdpa": partial(run, "sdpa", length),
        }
        yield Workload("SmolLM2 prefill", f"1,9/3,{length},64", contenders, tolerance=1e-3)
    for length, kinds in ((128, [None]), (8000, [None, "q8_0", "q4_0"])):
        stock = transformers.DynamicCache(config=config)
        run("headwise", length, stock)
        for kind in kinds:
            ours = Cache(config, kind)
            stock.crop(length - stock.get_seq_length())
            with torch.inference_mode():
                for index, (keys, values, *_) in enumerate(stock):
                    ours.update(keys, values, index)
            contenders = {
                OURS: partial(generate_one, "headwise", ours, length),
                "sdpa": partial(generate_one, "sdpa", stock, length),
            }
            name = "SmolLM2 generation" if kind is None else f"SmolLM2 generation, {kind}"
            yield Workload(name, f"1,9/3,1x{length},64", contenders, tolerance=1e-3 if kind is None else 3e-2)

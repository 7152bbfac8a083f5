"""Whole layers and models, against their stock attention."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from ..._engine.layer import MultiHeadAttention
from .workload import OURS, Settings, Workload

_PROMPTS, _DEPTH, _CHUNK = (128, 4096), 8192, 256


def layer_workloads(_: Settings) -> Iterator[Workload]:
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


def model_workloads(_: Settings) -> Iterator[Workload]:
    """A model with the shape of SmolLM2-135M and random weights."""
    import transformers

    from ...transformers import Cache

    config = smollm2_config()
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).eval()
    tokens = torch.randint(config.vocab_size, (1, max(_PROMPTS)))
    cache_keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    @torch.inference_mode()
    def run(implementation: str, length: int, cache: Any = None) -> Any:
        model.config._attn_implementation = implementation
        return model(tokens[:, :length], use_cache=cache is not None, logits_to_keep=1, **{cache_keyword: cache}).logits

    def chat(implementation: str) -> Any:
        model.config._attn_implementation = implementation
        settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(tokens[:, :32], min_new_tokens=32, max_new_tokens=32, **settings).logits

    def write_one(implementation: str, cache: Any) -> Any:
        if cache.get_seq_length() == _DEPTH + 32:
            cache.crop(-32)
        return run(implementation, 1, cache)

    @torch.inference_mode()
    def filled(cache: Any) -> Any:
        """With copies of one chunk, since reading all the tokens would take longer than the timing."""
        for index, (keys, values, *_) in enumerate(chunk):
            cache.update(*(x.repeat(1, 1, _DEPTH // _CHUNK, 1) for x in (keys, values)), index)
        return cache

    def workload(job: str, length: str, ours: Callable[[], Any], stock: Callable[[], Any], **rest: Any) -> Workload:
        rest.setdefault("tolerance", 1e-3)
        return Workload(f"SmolLM2 {job}", length, {OURS: ours, "sdpa": stock}, **rest)

    yield workload("generates 32 tokens", "32 tokens", partial(chat, "headwise"), partial(chat, "sdpa"))
    for length in _PROMPTS:
        yield workload("reads", f"{length:,} tokens", partial(run, "headwise", length), partial(run, "sdpa", length))
    stock_cache = partial(transformers.DynamicCache, config=config)
    run("headwise", _CHUNK, chunk := stock_cache())
    for name, make, tolerance in (
        ("a stock cache", stock_cache, 1e-3),
        ("Headwise's cache", partial(Cache, config), 1e-3),
        ("a q8_0 cache", partial(Cache, config, "q8_0"), 3e-2),
    ):
        ours, stock = partial(write_one, "headwise", filled(make())), partial(write_one, "sdpa", filled(stock_cache()))
        yield workload(f"writes with {name}", f"{_DEPTH:,} tokens", ours, stock, tolerance=tolerance, rounds_factor=5)

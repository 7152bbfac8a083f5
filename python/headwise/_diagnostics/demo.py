"""Runs real models through Headwise and through the stock attention, and compares them."""

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

import torch
import transformers

from .. import transformers as _registers_headwise  # noqa: F401
from .._engine.runtime import call_counts
from .bench.models import smollm2_config
from .bench.timing import median_seconds

GENERATOR = "openai-community/gpt2"
READER = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_SENTENCES = (
    "A cat sleeps on the warm windowsill.",
    "The central bank raised interest rates again this quarter.",
    "A kitten is napping in the sun.",
    "Borrowing is getting more expensive.",
)


@dataclass
class Comparison:
    task: str
    headwise_seconds: float
    stock_seconds: float
    #: The largest absolute difference between the two outputs, over the largest output.
    difference: float
    kernel_calls: int


@dataclass
class Loaded:
    model: Any
    #: None if the weights are random.
    tokenizer: Any


def _load(name: str, model_class: Any, stand_in: Any, say: Callable[[str], None]) -> Loaded:
    try:
        return Loaded(
            model_class.from_pretrained(name, dtype=torch.float32).eval(),
            transformers.AutoTokenizer.from_pretrained(name),
        )
    except Exception as error:  # The hub's HTTP clients raise several unrelated types when offline.
        say(f"Could not download {name} (offline? {type(error).__name__}). Using random weights of the same shape.")
        torch.manual_seed(0)
        return Loaded(model_class.from_config(stand_in).eval(), None)


def _difference(ours: torch.Tensor, stock: torch.Tensor) -> float:
    return float((ours - stock).abs().max() / stock.abs().max()) if ours.shape == stock.shape else float("inf")


def _compare(task: str, model: Any, run: Callable[[], torch.Tensor], rounds: int) -> Comparison:
    @torch.inference_mode()
    def using(implementation: str) -> torch.Tensor:
        model.config._attn_implementation = implementation
        return run()

    stock = using("sdpa")
    calls = call_counts()["forward"]
    ours = using("headwise")
    calls = call_counts()["forward"] - calls
    seconds = median_seconds({name: partial(using, name) for name in ("headwise", "sdpa")}, rounds, budget=8)
    return Comparison(task, seconds["headwise"], seconds["sdpa"], _difference(ours, stock), calls)


def _generate(prompt: str, new_tokens: int, say: Callable[[str], None], rounds: int) -> Iterator[Comparison]:
    gpt2 = _load(GENERATOR, transformers.AutoModelForCausalLM, transformers.GPT2Config(), say)
    model, limit = gpt2.model, gpt2.model.config.n_positions
    tokens = torch.arange(8)[None] if gpt2.tokenizer is None else gpt2.tokenizer(prompt, return_tensors="pt").input_ids
    if not 0 < tokens.shape[1] <= limit - new_tokens:
        raise ValueError(
            f"--prompt has {tokens.shape[1]} tokens; expected 1 to {limit - new_tokens} with {new_tokens} to generate"
        )
    texts = {}

    def generate() -> torch.Tensor:
        settings = {"do_sample": False, "no_repeat_ngram_size": 3, "pad_token_id": model.config.eos_token_id}
        result = model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=new_tokens,
            output_logits=True,
            return_dict_in_generate=True,
            **settings,
        )
        texts[model.config._attn_implementation] = result.sequences[0].tolist()
        return torch.cat(result.logits)

    yield _compare(f"GPT-2 generates {new_tokens} tokens", model, generate, rounds)
    if gpt2.tokenizer is not None:
        say(f"GPT-2 through Headwise: {gpt2.tokenizer.decode(texts['headwise'])!r}")
    say(f"The stock attention generates {'the same' if texts['headwise'] == texts['sdpa'] else 'OTHER'} tokens.")
    document = tokens.repeat(1, limit)[:, :limit]
    yield _compare(f"GPT-2 reads {limit:,} tokens", model, lambda: model(document, logits_to_keep=1).logits, rounds)


class _Stopwatch:
    """A streamer for `generate`, which gives it the prompt and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None: ...


def _read_long(length: int, new_tokens: int, say: Callable[[str], None]) -> Iterator[Comparison]:
    """Each runs once, being long. A token's time is the median."""
    reader = _load(READER, transformers.AutoModelForCausalLM, smollm2_config(), say)
    words = (
        torch.arange(64)[None]
        if reader.tokenizer is None
        else reader.tokenizer(" ".join(_SENTENCES), return_tensors="pt").input_ids
    )
    tokens = words.repeat(1, length // words.shape[1] + 1)[:, : length - new_tokens - 1]
    count, logits, reading, writing, calls = new_tokens + 1, {}, {}, {}, call_counts()["forward"]
    for name in ("sdpa", "headwise"):
        say(f"SmolLM2 is reading {tokens.shape[1]:,} tokens with {name}...")
        reader.model.config._attn_implementation, watch = name, _Stopwatch()
        settings = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "streamer": watch}
        result = reader.model.generate(
            tokens, attention_mask=torch.ones_like(tokens), output_logits=True, return_dict_in_generate=True, **settings
        )
        first, *rest = (later - earlier for earlier, later in pairwise(watch.times))
        logits[name], reading[name], writing[name] = torch.cat(result.logits), first, median(rest)
    calls = (call_counts()["forward"] - calls) // count
    for task, seconds, rows in (
        (f"SmolLM2 reads {tokens.shape[1]:,} tokens", reading, slice(1)),
        ("and then writes a token", writing, slice(1, None)),
    ):
        difference = _difference(logits["headwise"][rows], logits["sdpa"][rows])
        yield Comparison(task, seconds["headwise"], seconds["sdpa"], difference, calls)


def _embed(say: Callable[[str], None], rounds: int) -> Iterator[Comparison]:
    shape = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    minilm = _load(EMBEDDER, transformers.AutoModel, shape, say)

    def embedder(texts: list[str]) -> Callable[[], torch.Tensor]:
        if minilm.tokenizer is None:
            words = [torch.tensor([1 + len(word) for word in text.split()]) for text in texts]
            tokens = torch.nn.utils.rnn.pad_sequence(words, batch_first=True)
        else:
            tokens = minilm.tokenizer(texts, padding=True, return_tensors="pt").input_ids
        mask = tokens != 0

        def embed() -> torch.Tensor:
            states = minilm.model(tokens, attention_mask=mask).last_hidden_state
            return torch.nn.functional.normalize((states * mask[..., None]).sum(1))

        return embed

    if minilm.tokenizer is not None:
        minilm.model.config._attn_implementation = "headwise"
        with torch.inference_mode():
            embeddings = embedder(list(_SENTENCES))()
        for index, sentence in enumerate(_SENTENCES[:2]):
            similarity, nearest = (embeddings[2:] @ embeddings[index]).max(0)
            match = _SENTENCES[2 + int(nearest)]
            say(f"MiniLM through Headwise: {sentence!r} is nearest to {match!r} ({similarity:.2f})")
    passages = [" ".join(_SENTENCES * repeats) for repeats in range(6, 14)]
    yield _compare(f"MiniLM embeds {len(passages)} padded passages", minilm.model, embedder(passages), rounds)


def run_demo(prompt: str, new_tokens: int, rounds: int, length: int, say: Callable[[str], None]) -> list[Comparison]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    return [*_generate(prompt, new_tokens, say, rounds), *_embed(say, rounds), *_read_long(length, new_tokens, say)]

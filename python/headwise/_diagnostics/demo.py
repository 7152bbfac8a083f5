"""Runs real models through Headwise and through the stock attention, and compares them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers

from .. import transformers as _registers_headwise  # noqa: F401
from .bench.models import smollm2_config
from .compare.comparison import Announce, Comparison, compare
from .compare.runner import Job, Outcome, measure
from .compare.texts import SENTENCES
from .compare.torch_jobs import Batch, Forward, Generate, silence_transformers

GENERATOR = "openai-community/gpt2"
READER = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
#: A task's name, its model and its job.
Task = tuple[str, Any, Job]


@dataclass
class Loaded:
    model: Any
    #: None if the weights are random.
    tokenizer: Any

    def tokenize(self, texts: list[str]) -> Batch:
        """With no tokenizer, each word is a token."""
        if self.tokenizer is not None:
            return dict(self.tokenizer(texts, padding=len(texts) > 1, return_tensors="pt"))
        words = [torch.tensor([1 + len(word) % 100 for word in text.split()], dtype=torch.int64) for text in texts]
        tokens = torch.nn.utils.rnn.pad_sequence(words, batch_first=True)
        return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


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


def _repeated(batch: Batch, length: int) -> Batch:
    return {name: x.repeat(1, length // x.shape[1] + 1)[:, :length] for name, x in batch.items()}


def _gpt2(prompt: str, new_tokens: int, say: Callable[[str], None]) -> Iterator[Task]:
    gpt2 = _load(GENERATOR, transformers.AutoModelForCausalLM, transformers.GPT2Config(), say)
    model, limit, batch = gpt2.model, gpt2.model.config.n_positions, gpt2.tokenize([prompt])
    if not 0 < (length := batch["input_ids"].shape[1]) <= limit - new_tokens:
        raise ValueError(
            f"--prompt has {length} tokens; expected 1 to {limit - new_tokens} with {new_tokens} to generate"
        )
    texts, settings = {}, {"do_sample": False, "no_repeat_ngram_size": 3, "pad_token_id": model.config.eos_token_id}
    for name in ("sdpa", "headwise"):
        model.config._attn_implementation = name
        texts[name] = model.generate(**batch, max_new_tokens=new_tokens, **settings)[0].tolist()
    if gpt2.tokenizer is not None:
        say(f"GPT-2 through Headwise: {gpt2.tokenizer.decode(texts['headwise'])!r}")
    say(f"The stock attention generates {'the same' if texts['headwise'] == texts['sdpa'] else 'OTHER'} tokens.")
    yield f"GPT-2 writes {new_tokens} tokens", model, Generate(model, batch, new_tokens)
    yield f"GPT-2 reads {limit - 1:,} tokens", model, Generate(model, _repeated(batch, limit - 1), 1)


def _minilm(say: Callable[[str], None]) -> Iterator[Task]:
    shape = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    minilm = _load(EMBEDDER, transformers.AutoModel, shape, say)
    if minilm.tokenizer is not None:
        minilm.model.config._attn_implementation = "headwise"
        (states,) = Forward(minilm.model, [batch := minilm.tokenize(list(SENTENCES))]).run()
        embeddings = torch.nn.functional.normalize((states * batch["attention_mask"][..., None]).sum(1))
        for index, sentence in enumerate(SENTENCES[:2]):
            similarity, nearest = (embeddings[2:] @ embeddings[index]).max(0)
            match = SENTENCES[2 + int(nearest)]
            say(f"MiniLM through Headwise: {sentence!r} is nearest to {match!r} ({similarity:.2f})")
    passages = [" ".join(SENTENCES * repeats) for repeats in range(6, 14)]
    yield (
        f"MiniLM embeds {len(passages)} padded passages",
        minilm.model,
        Forward(minilm.model, [minilm.tokenize(passages)]),
    )


def _smollm2(length: int, new_tokens: int, say: Callable[[str], None]) -> Iterator[Task]:
    reader = _load(READER, transformers.AutoModelForCausalLM, smollm2_config(), say)
    prompt = _repeated(reader.tokenize([" ".join(SENTENCES)]), length - new_tokens - 1)
    yield "SmolLM2 continues a long text", reader.model, Generate(reader.model, prompt, new_tokens + 1)


def _using(implementation: str, model: Any, job: Job) -> Outcome:
    model.config._attn_implementation = implementation
    return measure(job)


def run_demo(
    prompt: str, new_tokens: int, rounds: int, length: int, say: Callable[[str], None], announce: Announce
) -> list[Comparison]:
    """In this process, and on one copy of each model."""
    silence_transformers()
    return [
        compare(name, partial(_using, "sdpa", model, job), partial(_using, "headwise", model, job), rounds, announce)
        for tasks in (_gpt2(prompt, new_tokens, say), _minilm(say), _smollm2(length, new_tokens, say))
        for name, model, job in tasks
    ]

"""Real models on texts of mixed lengths: with `unpad`, against the stock model."""

from collections.abc import Callable, Iterator
from functools import partial
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from ...transformers import unpad
from ..compare.texts import mixed_lengths
from . import memory
from .workload import OURS, Row, Settings, Workload, is_installed, relative_difference

_NAMES = {
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "MPNet": "sentence-transformers/all-mpnet-base-v2",
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
_SHORTEST, _LONGEST = 8, 256


def _embeddings(model: Any, tokens: Tensor, mask: Tensor) -> Tensor:
    states: Tensor = model(input_ids=tokens, attention_mask=mask).last_hidden_state
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


@torch.inference_mode()
def _infer(model: Any, tokens: Tensor, mask: Tensor) -> Tensor:
    return _embeddings(model, tokens, mask)


def _train(model: Any, tokens: Tensor, mask: Tensor) -> list[Tensor]:
    """Both passes, without dropout, on which `sdpa` would leave its fused kernel."""
    model.zero_grad()
    _embeddings(model, tokens, mask).square().sum().backward()
    return [model.embeddings.word_embeddings.weight.grad]


def _first_token(model: Any, tokens: Tensor, mask: Tensor) -> Any:
    """With the padding on the left."""
    settings = {"max_new_tokens": 1, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(tokens.flip(1), attention_mask=mask.flip(1), **settings).logits[0]


class _Job(NamedTuple):
    model: str
    name: str
    run: Callable[..., Any]
    texts: int
    #: Either the share of real tokens among texts of mixed lengths, or the one length of them all.
    filling: float | int

    def load(self, contender: str) -> Any:
        kind = transformers.AutoModelForCausalLM if self.run is _first_token else transformers.AutoModel
        model = kind.from_pretrained(_NAMES[self.model], dtype=torch.float32)
        return unpad(model) if contender == OURS else model

    def batch(self) -> tuple[Tensor, Tensor]:
        torch.manual_seed(0)
        if self.filling < 1:
            lengths = torch.from_numpy(mixed_lengths(self.texts, _SHORTEST, _LONGEST, self.filling))
        else:
            lengths = torch.full([self.texts], self.filling)
        mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
        return torch.randint(1000, 30000, mask.shape) * mask, mask

    def label(self) -> tuple[str, str]:
        mask = self.batch()[1]
        return f"{self.model} {self.name}, {float(mask.float().mean()):.0%} real", f"{len(mask)} × {mask.shape[1]}"


_JOBS = [_Job("MiniLM", "inference", _infer, *batch) for batch in ((32, 0.29), (32, 0.5), (32, 128), (1, 12))]
_JOBS += [_Job("MiniLM", "training", _train, *batch) for batch in ((32, 0.29), (32, 128))]
_JOBS += [_Job("MPNet", "inference", _infer, *batch) for batch in ((32, 0.23), (1, 12))]
_JOBS += [_Job("SmolLM2", "first token", _first_token, *batch) for batch in ((16, 0.3), (8, 128))]


def _encode_workload(model: str, count: int) -> Workload:
    """On paragraphs of Python's manual, which comes with Python."""
    from sentence_transformers import SentenceTransformer

    load = partial(SentenceTransformer, _NAMES[model], device="cpu")
    ours, stock = unpad(load()), load()
    paragraphs = (x for topic in topics.values() for x in topic.split("\n\n") if x[:1].isalpha() and x.endswith("."))
    texts = list(dict.fromkeys(" ".join(x.split()) for x in paragraphs))[:count]
    contenders: dict[str, Any] = {OURS: partial(ours.encode, texts), "stock": partial(stock.encode, texts)}

    def check() -> float:
        return relative_difference(ours.encode(texts[:64]), stock.encode(texts[:64]))

    return Workload(f"{model} SentenceTransformer.encode", f"{len(texts)} paragraphs", contenders, check=check)


def padded_workloads(_: Settings) -> Iterator[Workload]:
    if is_installed("sentence_transformers"):
        yield _encode_workload("MiniLM", 500)
    for job in _JOBS:
        contenders: dict[str, Any] = {x: partial(job.run, job.load(x), *job.batch()) for x in (OURS, "stock")}
        yield Workload(*job.label(), contenders, rounds_factor=9 if job.texts == 1 else 1)


def _peak_mib(job: _Job, contender: str) -> float:
    model, (tokens, mask) = job.load(contender), job.batch()
    sum(x.sum().item() for x in model.parameters())  # The weights are mapped, and count only once they are read.
    _infer(model.base_model, tokens[:1, :2], mask[:1, :2])
    return memory.peak_and_result(partial(job.run, model, tokens, mask))[0]


def padded_memory_rows(settings: Settings) -> Iterator[Row]:
    return (memory.memory_row(*job.label(), partial(_peak_mib, job), settings) for job in _JOBS if job.filling <= 0.3)

"""Real MiniLM on texts of mixed lengths: with `unpad`, against `sdpa`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from ...transformers import unpad
from .workload import OURS, Workload, is_installed, relative_difference

_NAME = "sentence-transformers/all-MiniLM-L6-v2"
_SHORTEST, _LONGEST = 8, 256


def _lengths(texts: int, real_share: float) -> Tensor:
    """From the shortest to the longest, along the power curve that fills `real_share` of the slots."""
    powers = torch.logspace(-3, 1, 1000)[:, None]
    curves = (_SHORTEST + (_LONGEST - _SHORTEST) * torch.linspace(0, 1, texts) ** powers).round().long()
    return curves[(curves.sum(1) - real_share * texts * _LONGEST).abs().argmin()][torch.randperm(texts)]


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


def _batch_workloads() -> Iterator[Workload]:
    load = partial(transformers.AutoModel.from_pretrained, _NAME, attn_implementation="sdpa")
    models = {OURS: unpad(load()), "sdpa": load()}
    batches = [_lengths(32, share) for share in (0.29, 0.5, 0.87)] + [torch.full([32], 128), torch.tensor([12])]
    for job, run in (("inference", _infer), ("training", _train)):
        for lengths in batches:
            mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
            tokens = torch.randint(1000, 30000, mask.shape) * mask
            name = f"MiniLM {job}, {float(mask.float().mean()):.0%} real"
            contenders: dict[str, Any] = {peer: partial(run, model, tokens, mask) for peer, model in models.items()}
            yield Workload(name, f"{len(mask)},12,{mask.shape[1]},32", contenders)


def _encode_workload() -> Workload:
    from sentence_transformers import SentenceTransformer

    load = partial(SentenceTransformer, _NAME, device="cpu")
    ours, stock = unpad(load()), load()
    words = sorted(word for word in stock.tokenizer.get_vocab() if word.isascii() and word.isalpha())
    lengths = torch.randint(_SHORTEST, _LONGEST + 1, [500]).tolist()
    # The tokenizer adds two tokens of its own.
    texts = [" ".join(words[x] for x in torch.randint(len(words), [length - 2]).tolist()) for length in lengths]
    contenders: dict[str, Any] = {OURS: partial(ours.encode, texts), "sdpa": partial(stock.encode, texts)}
    shape = f"500 texts of {_SHORTEST} to {_LONGEST}"

    def check() -> float:
        return relative_difference(ours.encode(texts[:64]), stock.encode(texts[:64]))

    return Workload("SentenceTransformer.encode", shape, contenders, check=check)


def padded_workloads() -> Iterator[Workload]:
    torch.manual_seed(0)
    yield from _batch_workloads()
    if is_installed("sentence_transformers"):
        yield _encode_workload()

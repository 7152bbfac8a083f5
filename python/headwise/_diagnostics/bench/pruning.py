"""BERT-base with half its heads, against itself with all of them. Both run on Headwise."""

from collections.abc import Iterator
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from ..._inspect.pruning import prune
from ...transformers._prune.layout import count_heads
from ..compare.texts import SENTENCES
from .workload import OURS, Settings, Workload, relative_difference

_NAME = "google-bert/bert-base-uncased"


@torch.inference_mode()
def _infer(model: Any, tokens: torch.Tensor) -> Any:
    return model(input_ids=tokens).last_hidden_state


def pruning_workloads(_: Settings) -> Iterator[Workload]:
    load = partial(transformers.AutoModel.from_pretrained, dtype=torch.float32)
    whole = load(_NAME, attn_implementation="headwise")
    texts = transformers.AutoTokenizer.from_pretrained(_NAME)(list(SENTENCES), padding=True, return_tensors="pt")
    smaller = prune(whole, [texts], keep=count_heads(whole) // 2)
    tokens = torch.randint(1000, 30000, (32, 128), generator=torch.Generator().manual_seed(0))
    with TemporaryDirectory() as folder:  # It must agree with what transformers alone makes of its files.
        smaller.save_pretrained(folder)
        difference = relative_difference(_infer(smaller, tokens[:2]), _infer(load(folder), tokens[:2]))
    contenders: dict[str, Any] = {OURS: partial(_infer, smaller, tokens), "unpruned": partial(_infer, whole, tokens)}
    yield Workload("BERT-base, half its heads", "32 × 128", contenders, check=lambda: difference)

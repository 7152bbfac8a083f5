"""What users do with a model of transformers. Nothing here switches it to Headwise."""

import logging
import time
from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import median
from typing import Any

import torch
import transformers
from torch import Tensor

from .runner import Job

Batch = Mapping[str, Tensor]


def silence_transformers() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)


class Forward(Job):
    """An encoder on padded batches. Of a result for each position, only the real tokens' count."""

    def __init__(self, model: Any, batches: Sequence[Batch]) -> None:
        self._model, self._batches = model, batches

    @torch.inference_mode()
    def run(self) -> list[Tensor]:
        return [self._model(**batch)[0] for batch in self._batches]

    def comparable(self, results: list[Tensor]) -> list[Any]:
        pairs = ((x, batch["attention_mask"] != 0) for x, batch in zip(results, self._batches, strict=True))
        return [(x[mask] if x.shape[:2] == mask.shape else x).float().numpy() for x, mask in pairs]


class Encode(Job):
    """A `SentenceTransformer`, which tokenizes the texts and sorts them by length."""

    def __init__(self, model: Any, texts: list[str]) -> None:
        self._model, self._texts = model, texts

    def run(self) -> Any:
        return self._model.encode(self._texts, show_progress_bar=False)


class Generate(Job):
    """It is made to write the prompt's own tokens again, so that rounding cannot send two runs different ways."""

    def __init__(self, model: Any, prompts: Batch, new_tokens: int) -> None:
        self._model, self._prompts, self._new_tokens = model, prompts, new_tokens
        self._times: list[float] = []

    def put(self, _: Tensor) -> None:
        """As a streamer, it gets the prompt and then each new token."""
        self._times.append(time.perf_counter())

    def end(self) -> None:
        first, *rest = (later - earlier for earlier, later in pairwise(self._times))
        if rest:
            self.stages = {
                f"reads {self._prompts['input_ids'].shape[1]:,} tokens": first,
                "writes a token": median(rest),
            }

    def run(self) -> Any:
        tokens, self._times = self._prompts["input_ids"], []
        return self._model.generate(
            input_ids=tokens,
            attention_mask=self._prompts["attention_mask"],
            max_new_tokens=self._new_tokens,
            do_sample=False,
            num_beams=1,
            eos_token_id=[],
            pad_token_id=0,
            prefix_allowed_tokens_fn=lambda row, so_far: [int(tokens[row, len(so_far) % tokens.shape[1]])],
            streamer=self,
            output_logits=True,
            return_dict_in_generate=True,
        ).logits

    def comparable(self, results: Sequence[Tensor]) -> list[Any]:
        return [torch.cat(list(results)).float().numpy()]

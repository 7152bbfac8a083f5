"""A whole model in llama.cpp, with the back end and without, at several depths of its cache."""

import ctypes
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from ..._engine.runtime import call_counts, get_num_threads
from ...llama_cpp import disable, enable
from ...llama_cpp._model import open_gguf
from .workload import OURS, Row, Settings, Workload, with_every_peer

DEPTHS = (128, 2048, 8192)
_PROMPT = 512
_CACHES = {"f16": llama_cpp.GGML_TYPE_F16, "q8_0": llama_cpp.GGML_TYPE_Q8_0}


class _Context:
    def __init__(self, model: Any, tokens: np.ndarray, cache: str, fused: bool, stack: ExitStack) -> None:
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_batch, settings.n_ubatch = len(tokens), _PROMPT, _PROMPT
        settings.n_threads = settings.n_threads_batch = get_num_threads()
        settings.type_k = settings.type_v = _CACHES[cache]
        settings.flash_attn_type = int(fused)
        self._context = llama_cpp.llama_init_from_model(model, settings)
        if not self._context:
            raise RuntimeError(f"llama.cpp cannot give this model a {cache} cache of {len(tokens)} tokens")
        stack.callback(llama_cpp.llama_free, self._context)
        self._tokens = tokens
        self._words = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def run(self, depth: int, count: int) -> np.ndarray:
        """The last logits of `count` tokens that follow the first `depth`."""
        is_cut = llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), 0, depth, -1)
        tokens = self._tokens[depth:].ctypes.data_as(llama_cpp.llama_token_p)
        if not is_cut or llama_cpp.llama_decode(self._context, llama_cpp.llama_batch_get_one(tokens, count)) != 0:
            raise RuntimeError("llama.cpp cannot run this model again from a depth; expected a plain decoder")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, -1), [self._words]).copy()

    def copy_cache(self, other: "_Context") -> None:
        size = llama_cpp.llama_state_seq_get_size(other._context, 0)
        state = (ctypes.c_uint8 * size)()
        llama_cpp.llama_state_seq_get_data(other._context, state, size, 0)
        if llama_cpp.llama_state_seq_set_data(self._context, state, size, 0) == 0:
            raise RuntimeError("llama.cpp could not copy a cache")


def _with_rates(count: int, depth: int, row: Row) -> Row:
    rates = {name: count / time for name, time in row["seconds"].items()}
    return with_every_peer(row) | {"depth": depth, "tokens_per_second": rates}


def _cache_workloads(model: Any, tokens: np.ndarray, cache: str, settings: Settings) -> Iterator[Workload]:
    with ExitStack() as stack:
        enable()
        contexts = {OURS: _Context(model, tokens, cache, True, stack)}
        disable()
        if cache == "f16":  # Quantized values need fused attention.
            contexts["-fa off"] = _Context(model, tokens, cache, False, stack)
        # Its cache has the layout of ours, and would take far longer to fill than to copy.
        fused = _Context(model, tokens, cache, True, stack)
        filled, calls = 0, call_counts()
        for depth in sorted(set(settings.depths or DEPTHS)):
            for first in range(filled, depth, _PROMPT):
                settings.announce(f"filling the {cache} cache, {first} of {depth} tokens")
                for context in contexts.values():
                    context.run(first, min(_PROMPT, depth - first))
            if call_counts() == calls:
                raise RuntimeError(f"none of this model's attention reaches Headwise with a {cache} cache")
            filled = depth
            fused.copy_cache(contexts[OURS])
            for name, count in (("prompt", _PROMPT), ("generation", 1)):
                runs: dict[str, Callable[[], Any]] = {
                    peer: partial(context.run, depth, count) for peer, context in (contexts | {"-fa on": fused}).items()
                }
                finish = partial(_with_rates, count, depth)
                # llama.cpp rounds every layer's inputs to 8 bits, which magnifies the least difference.
                yield Workload(f"{name}, {cache}", f"{count}x{depth}", runs, tolerance=0.1, finish=finish)


def llama_workloads(settings: Settings) -> Iterator[Workload]:
    with ExitStack() as stack:
        if (path := settings.model) is None:
            from .random_gguf import write_random_model

            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "random.gguf")
            write_random_model(path)
        model = stack.enter_context(open_gguf(path))._model
        words = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        tokens = np.random.default_rng(0).integers(words, size=max(settings.depths or DEPTHS) + _PROMPT, dtype=np.int32)
        for cache in _CACHES:
            yield from _cache_workloads(model, tokens, cache, settings)

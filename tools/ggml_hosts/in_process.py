"""Times decoders and a vision encoder in llama-cpp-python, with Headwise and without."""

import ctypes
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

import headwise
from headwise._diagnostics.bench.timing import median_seconds
from headwise.llama_cpp import disable, enable

from . import random_models

_CHUNK = 512
_CACHES = {"f16": llama_cpp.GGML_TYPE_F16, "q8_0": llama_cpp.GGML_TYPE_Q8_0}
_ignore_log = llama_cpp.llama_log_callback(lambda *_: None)


def _load(path: Path, stack: ExitStack) -> Any:
    llama_cpp.llama_log_set(_ignore_log, None)
    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(os.fsencode(path), llama_cpp.llama_model_default_params())
    stack.callback(llama_cpp.llama_model_free, model)
    return model


class _Context:
    def __init__(self, model: Any, length: int, cache: str, fused: bool, stack: ExitStack, sequences: int = 1) -> None:
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_batch, settings.n_ubatch = length, _CHUNK, _CHUNK
        settings.n_threads = settings.n_threads_batch = headwise.get_num_threads()
        settings.type_k = settings.type_v = _CACHES[cache]
        settings.flash_attn_type, settings.n_seq_max, settings.kv_unified = int(fused), sequences, sequences > 1
        self._context = llama_cpp.llama_init_from_model(model, settings)
        stack.callback(llama_cpp.llama_free, self._context)
        self.memory = llama_cpp.llama_get_memory(self._context)
        self._words = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self._random = np.random.default_rng(0)

    def run(self, depth: int, count: int) -> None:
        """Every token gets logits, since the last layer would otherwise skip most of its work."""
        llama_cpp.llama_memory_seq_rm(self.memory, 0, depth, -1)
        tokens, wanted = (
            self._random.integers(self._words, size=count, dtype=np.int32),
            (ctypes.c_int8 * count)(*[1] * count),
        )
        batch = llama_cpp.llama_batch_get_one(tokens.ctypes.data_as(llama_cpp.llama_token_p), count)
        batch.logits = wanted
        if llama_cpp.llama_decode(self._context, batch) != 0:
            raise RuntimeError("llama.cpp could not decode")

    def state(self) -> Any:
        state = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(self._context, 0))()
        llama_cpp.llama_state_seq_get_data(self._context, state, len(state), 0)
        return state

    def restore(self, state: Any, sequence: int = 0) -> None:
        if llama_cpp.llama_state_seq_set_data(self._context, state, len(state), sequence) == 0:
            raise RuntimeError("llama.cpp could not restore a cache")


def _filled_state(model: Any, depth: int, cache: str, fused: bool) -> Any:
    """One chunk of tokens, moved to each position in turn. Reading them all would take many minutes."""
    with ExitStack() as stack:
        context = _Context(model, depth + 2 * _CHUNK, cache, fused, stack, sequences=2)
        context.run(0, _CHUNK)
        chunk = context.state()
        for first in range(_CHUNK, depth, _CHUNK):
            context.restore(chunk, 1)
            llama_cpp.llama_memory_seq_add(context.memory, 1, -1, -1, first)
            llama_cpp.llama_memory_seq_cp(context.memory, 1, 0, -1, -1)
            llama_cpp.llama_memory_seq_rm(context.memory, 1, -1, -1)
        context.run(depth, 1)
        return context.state()


def decoder_rows(
    folder: Path, name: str, counts_by_depth: Mapping[int, Sequence[int]], source: Path | None = None
) -> Iterator[dict[str, Any]]:
    """With `source`, the back end that is built from it runs too."""
    random_models.write_decoder(folder / "decoder.gguf", random_models.DECODERS[name])
    depths = sorted(counts_by_depth, reverse=True)
    length = depths[0] + _CHUNK
    for cache in _CACHES:
        with ExitStack() as stack:
            model = _load(folder / "decoder.gguf", stack)
            # Quantized values need fused attention.
            contexts = {"-fa off": _Context(model, length, cache, False, stack)} if cache == "f16" else {}
            contexts["-fa on"] = _Context(model, length, cache, True, stack)
            for contender, tree in {"Headwise": None, **({"back end": source} if source else {})}.items():
                enable(tree)
                contexts[contender] = _Context(model, length, cache, True, stack)
                disable()
            states = {fused: _filled_state(model, depths[0], cache, fused) for fused in {True, cache != "f16"}}
            for contender, context in contexts.items():
                context.restore(states[contender != "-fa off"])
            for depth in depths:
                for count in counts_by_depth[depth]:
                    calls = headwise.call_counts()
                    runs = {contender: partial(context.run, depth, count) for contender, context in contexts.items()}
                    seconds = median_seconds(runs, 25, budget=2)
                    assert headwise.call_counts() != calls
                    job = "writes" if count == 1 else f"reads {count} tokens"
                    yield {"name": f"{name} {job}, {depth:,} deep", "shape": f"{cache} cache", "seconds": seconds}


def picture_encoder(
    text_model: Path, encoder: Path, pixels: np.ndarray, stack: ExitStack
) -> Callable[[bool], np.ndarray]:
    """Gives the embeddings of the picture's first tile, with Headwise or without. `pixels` is [rows, columns, 3]."""
    from llama_cpp import mtmd_cpp as mtmd

    model = _load(text_model, stack)
    mtmd.mtmd_log_set(_ignore_log, None)
    settings = mtmd.mtmd_context_params_default()
    settings.n_threads, settings.flash_attn_type, settings.warmup = headwise.get_num_threads(), 1, False
    context = mtmd.mtmd_init_from_file(os.fsencode(encoder), model, settings)
    stack.callback(mtmd.mtmd_free, context)
    data = (ctypes.c_uint8 * pixels.size).from_buffer_copy(pixels.tobytes())
    picture = mtmd.mtmd_bitmap_init(pixels.shape[1], pixels.shape[0], data)
    chunks, marker = mtmd.mtmd_input_chunks_init(), mtmd.mtmd_default_marker()
    text = mtmd.mtmd_input_text(marker, len(marker), False, True)
    mtmd.mtmd_tokenize(context, chunks, ctypes.byref(text), (ctypes.c_void_p * 1)(picture), 1)
    parts = (mtmd.mtmd_input_chunks_get(chunks, index) for index in range(mtmd.mtmd_input_chunks_size(chunks)))
    tile = next(part for part in parts if mtmd.mtmd_input_chunk_get_type(part) == mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE)
    shape = mtmd.mtmd_input_chunk_get_n_tokens(tile), llama_cpp.llama_model_n_embd(model)

    def encode(is_served: bool) -> np.ndarray:
        (enable if is_served else disable)()
        calls = headwise.call_counts()
        if mtmd.mtmd_encode_chunk(context, tile) != 0 or (headwise.call_counts() != calls) != is_served:
            raise RuntimeError("the picture was not encoded as asked")
        return np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(context), shape).copy()

    return encode


def vision_rows(folder: Path, text_model: Path, layers_by_side: Mapping[int, int]) -> Iterator[dict[str, Any]]:
    pixels = np.random.default_rng(0).integers(256, size=(500, 500, 3), dtype=np.uint8)
    for side, layers in layers_by_side.items():
        with ExitStack() as stack:
            width = llama_cpp.llama_model_n_embd(_load(text_model, stack))
            random_models.write_vision_encoder(folder / "vision.gguf", side, layers, width)
            encode = picture_encoder(text_model, folder / "vision.gguf", pixels, stack)
            seconds = median_seconds({"Headwise": partial(encode, True), "-fa on": partial(encode, False)}, 9)
            yield {"name": "Gemma 3's SigLIP", "shape": f"{side * side:,} patches", "seconds": seconds}

"""ggml's fused attention, from llama-cpp-python's own build of it, on the CPU back end."""

import ctypes
import weakref
from collections.abc import Callable
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

_TYPES = {"float32": 0, "float16": 1, "q4_0": 2, "q8_0": 8, "bfloat16": 30}


class _Settings(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


def _ggml(name: str, *arguments: Any, result: Any = c_void_p) -> Any:
    """Integers and pointers are passed as 64 bits."""
    function = ctypes.CFUNCTYPE(result)((f"ggml_{name}", llama_cpp.llama_cpp._lib))
    return function(*(c_int64(x) if isinstance(x, int) else x for x in arguments))


def ggml_peer(
    inputs: list[NDArray[np.float32]], mask: NDArray[np.bool_] | None, kind: str, threads: int
) -> Callable[[], Any]:
    """k and v are kept as `kind`. ggml's q and output are always float32."""
    batch, heads, queries, size = inputs[0].shape
    room = 2 * sum(x.nbytes for x in inputs) + 2 * batch * queries * inputs[1].shape[2] + (1 << 20)
    context, backend = _ggml("init", _Settings(room, None, False)), _ggml("backend_cpu_init")

    def run() -> Any:
        if status := _ggml("backend_graph_compute", backend, graph, result=c_int):
            raise RuntimeError(f"ggml's attention ended with status {status}")
        return output

    weakref.finalize(run, _ggml, "free", context)
    weakref.finalize(run, _ggml, "backend_free", backend)

    def tensor(numbers: NDArray[Any], kind: str) -> Any:
        numbers, columns = np.ascontiguousarray(numbers, np.float32), numbers.shape[-1]
        made = _ggml("new_tensor_4d", context, _TYPES[kind], *reversed(numbers.shape))
        places = (numbers.ctypes.data, _ggml("get_data", made))
        _ggml("quantize_chunk", _TYPES[kind], *places, 0, numbers.size // columns, columns, None)
        return made

    bias = None
    if mask is not None:
        rows = np.broadcast_to(mask, np.broadcast_shapes(mask.shape, (1, 1, queries, 1)))
        bias = tensor(np.where(rows, 0, -np.inf), "float16")
    tensors = map(tensor, inputs, ("float32", kind, kind))
    node = _ggml("flash_attn_ext", context, *tensors, bias, c_float(size**-0.5), c_float(0), c_float(0))
    graph = _ggml("new_graph", context)
    _ggml("build_forward_expand", graph, node)
    _ggml("backend_cpu_set_n_threads", backend, threads)
    numbers = _ggml("get_data", node, result=ctypes.POINTER(c_float))
    output = np.ctypeslib.as_array(numbers, (batch, queries, heads, size)).swapaxes(1, 2)
    return run

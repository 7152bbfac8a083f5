"""OpenVINO's attention, on fixed shapes, in the inputs' own precision, and with a preallocated result."""

from collections.abc import Callable
from typing import Any

import numpy as np
import openvino
from numpy.typing import NDArray
from openvino import opset13

from .shapes import Shape


def openvino_peer(
    shape: Shape, inputs: list[NDArray[np.float32]], mask: NDArray[np.bool_] | None, threads: int
) -> Callable[[], Any]:
    q, k, v = inputs
    # Its operator has no grouped heads. They are folded or repeated here, outside the time.
    if shape.queries == 1:
        q = q.reshape(shape.batch, shape.kv_heads, -1, shape.size)
    else:
        k, v = (x.repeat(shape.heads // shape.kv_heads, 1) for x in (k, v))
    arrays: list[NDArray[Any]] = [q, k, v, *([] if mask is None else [mask])]
    parameters = [opset13.parameter(x.shape, x.dtype) for x in arrays]
    node = opset13.scaled_dot_product_attention(*parameters, causal=shape.causal and mask is None)
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": {"bfloat16": "bf16", "float16": "f16"}.get(shape.dtype, "f32"),
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_HYPER_THREADING": True,  # Or it would take fewer threads than the others.
        "ENABLE_CPU_PINNING": False,
    }
    request = openvino.compile_model(openvino.Model([node], parameters), "CPU", settings).create_infer_request()
    for index, array in enumerate(arrays):
        request.set_input_tensor(index, openvino.Tensor(array))
    output = request.get_output_tensor().data.reshape(inputs[0].shape)

    def run() -> Any:
        request.infer(share_outputs=True)
        return output

    return run

"""Every private name of PyTorch's that Headwise uses, and what it assumes of the parts that it stands in for.

A missing name is never an error here. It fails the check of the assumption that needs it, and callers ask that first.
"""

import copy
import ctypes
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad, profiler
from torch.utils.checkpoint import checkpoint

from .. import _core
from .._engine.hosts import Assumption, assumption, constant_when_compiled, find, too_old_reason
from .._engine.options import Options


def _numbers(*shape: int) -> Tensor:
    """An input for a check, which may not draw random numbers."""
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).sin().view(shape)


# What the kernels need before they may take any tensor.

_count_dispatch_modes: Callable[[], int] = find("torch:_C._len_torch_dispatch_stack")
_has_transforms: Callable[[], bool] = find("torch:_C._are_functorch_transforms_active")
_list_transforms = find("torch:_C._functorch.get_interpreter_stack")
_has_storage = find("torch:_C._has_storage")
_is_any_autocast_on = find("torch:_C._is_any_autocast_enabled")
#: `torch.jit.is_tracing` takes three times as long.
is_jit_tracing: Callable[[], bool] = find("torch:_C._is_tracing", find("torch:jit.is_tracing"))
_ORDINARY_TYPES = (Tensor, nn.Parameter)
_ALL_STAYS = "every call runs on PyTorch's own operations"


@assumption("torch", "its DLPack exchange table", purpose="reads tensors without a copy", otherwise=_ALL_STAYS)
def TENSORS() -> bool:
    _core.register_torch(torch)
    x = _numbers(3, 2, 4).transpose(0, 1)
    return _core.Call(x, x, x, Options()).output_shape == (2, 3, 4)


@assumption("torch", "how it shows its modes", purpose="lets plain calls skip the dispatcher", otherwise=_ALL_STAYS)
def MODES() -> bool:
    seen: list[Any] = [_count_dispatch_modes(), _has_transforms(), _has_storage(_numbers(1))]

    def look(x: Tensor) -> Tensor:
        seen.extend((_has_transforms(), _has_storage(x), [level.key().name for level in _list_transforms()]))
        return x

    torch.func.vjp(lambda x: torch.func.functionalize(lambda _: look(x))(x), _numbers(1))
    with find("torch:utils._python_dispatch.TorchDispatchMode")(), torch.autocast("cpu"):
        seen.extend((_count_dispatch_modes(), _is_any_autocast_on()))
    if forward_ad._current_level < 0:  # The level belongs to the process, and cannot be entered twice.
        with forward_ad.dual_level():
            if forward_ad._current_level < 0:
                return False
    expected = [0, False, True, True, False, ["Grad", "Functionalize"], 1, True]
    return seen == expected and profiler._is_profiler_enabled in (False, True)


#: Why the kernels take no tensors at all, or None. The functions below then give their most careful answers.
UNSUPPORTED = too_old_reason("torch", torch.__version__) or TENSORS.unsupported_reason() or MODES.unsupported_reason()

#: False only if autocast is off on the CPU.
may_autocast: Callable[[], bool] = (lambda: True) if UNSUPPORTED else _is_any_autocast_on


def is_transformed() -> bool:
    """Whether a `torch.func` transform is in force."""
    return UNSUPPORTED is not None or _has_transforms()


@constant_when_compiled
def transforms() -> tuple[str, ...]:
    """The kinds of those transforms, such as "Grad" and "Vmap"."""
    return () if UNSUPPORTED else tuple(level.key().name for level in _list_transforms() or ())


def has_forward_derivatives() -> bool:
    """Whether a tensor may have a tangent."""
    return UNSUPPORTED is not None or forward_ad._current_level >= 0


def is_traced() -> bool:
    """Whether a compiler, tracer, dispatch mode or transform needs to see an operator."""
    if torch.compiler.is_compiling() or UNSUPPORTED:
        return True
    return _count_dispatch_modes() > 0 or _has_transforms() or is_jit_tracing()


def is_watched() -> bool:
    """The same, or PyTorch's profiler, or forward-mode derivatives."""
    return is_traced() or profiler._is_profiler_enabled or forward_ad._current_level >= 0


@constant_when_compiled
def is_exporting_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


@constant_when_compiled
def is_exporting() -> bool:
    """PyTorch 2.10's compiler would take its own function for True whenever it traced it."""
    return torch.compiler.is_exporting()


def is_plain_eager(tensors: Sequence[Tensor | None]) -> bool:
    """Whether the dispatcher, which costs more than a small call's arithmetic, can be left out."""
    if is_traced() or profiler._is_profiler_enabled:
        return False
    return all(type(x) in _ORDINARY_TYPES and _has_storage(x) for x in tensors if x is not None)


# Names with a slower stand-in, whose loss changes no result.


def _assert_now(condition: Tensor, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


#: Fails on the device, without waiting for it.
assert_async: Callable[[Tensor, str], None] = find("torch:_assert_async", _assert_now)
#: Not by its name in `torch.nn.functional`, to which users assign Headwise's function.
stock_attention: Callable[..., Tensor] = find(
    "torch:_C._nn.scaled_dot_product_attention", nn.functional.scaled_dot_product_attention
)


@assumption("torch", "torch_parallel_for", purpose="lends its threads", otherwise="the kernels use their own threads")
def THREADS() -> bool:
    """Two functions of PyTorch's stable C API, which the extension of its Python package links to."""
    library = ctypes.CDLL(torch._C.__file__)
    functions = (library.torch_parallel_for, library.torch_get_num_threads)
    count = ctypes.c_uint32()
    if library.torch_get_num_threads(ctypes.byref(count)) != 0 or count.value < 1:
        return False
    _core.use_torch_threads(*(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions))
    return True


# Derivatives.

_SingleLevelFunction: Any = find("torch:autograd.function._SingleLevelFunction")
_single_level = find("torch:_functorch.utils.enable_single_level_autograd_function")
_below_autograd = find("torch:_C._AutoDispatchBelowAutograd")
_KEYS_BELOW_AUTOGRAD = find("torch:_C._after_autograd_keyset")


@assumption(
    "torch",
    "its single-level autograd functions",
    purpose="differentiates the operators under torch.func",
    otherwise="calls under torch.func run on PyTorch's own operations",
)
def SINGLE_LEVEL() -> bool:
    class Double(_SingleLevelFunction):  # type: ignore[misc]
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Any:
            with torch.enable_grad(), _below_autograd():
                return x * 2, (x * 2).requires_grad

    with _single_level():
        output, was_recorded_twice = Double.apply(_numbers(1).requires_grad_())
    kept = [_KEYS_BELOW_AUTOGRAD.has(key) for key in (torch.DispatchKey.CPU, torch.DispatchKey.AutogradCPU)]
    return output.requires_grad and not was_recorded_twice and kept == [True, False]


def unwrapped_apply(function: Any) -> Any:
    """`function.apply` without what it adds for the wrappers of `torch.func`."""
    return function.apply if SINGLE_LEVEL.unsupported_reason() else super(torch.autograd.Function, function).apply


def register_autograd(operator: Any, backward: Any, setup_context: Any, library: torch.library.Library) -> None:
    """As `torch.library.register_autograd`, which `torch.func` refuses. This records one level of a transform at a
    time, as PyTorch's own operators do."""
    if SINGLE_LEVEL.unsupported_reason():
        torch.library.register_autograd(operator, backward, setup_context=setup_context, lib=library)
        return

    def redispatch(keys: Any, arguments: Sequence[Any]) -> Any:
        with _below_autograd():
            return operator.redispatch(keys & _KEYS_BELOW_AUTOGRAD, *arguments)

    class Attention(_SingleLevelFunction):  # type: ignore[misc]
        @staticmethod
        def forward(ctx: Any, *arguments_and_keys: Any) -> Any:
            *arguments, keys = arguments_and_keys
            with torch.enable_grad():  # For the levels outside this one.
                results = redispatch(keys, arguments)
            setup_context(ctx, arguments, results)
            return results

        @staticmethod
        def backward(ctx: Any, *upstream: Any) -> Any:
            return *backward(ctx, *upstream), None

    def kernel(keys: Any, *arguments: Any) -> Any:
        if not (torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in arguments)):
            return redispatch(keys, arguments)
        with _single_level():
            return Attention.apply(*arguments, keys)

    library.impl(operator, kernel, "Autograd", with_keyset=True)


# The attention that Headwise stands in for.


def _scores(x: Tensor) -> Tensor:
    """Of the first two rows of `x` on all three, under a causal mask that puts the first query at the first key."""
    hidden = torch.ones(2, 3, dtype=torch.bool).triu(1)
    return (x[..., :2, :] @ x.mT / math.sqrt(x.shape[-1])).masked_fill(hidden, -math.inf)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    """Loosely, since the process may have asked for products of low precision."""
    return actual.shape == expected.shape and torch.allclose(actual, expected, atol=0.02)


def _is_attention(function: Callable[..., Tensor]) -> bool:
    """Tries each way to hide a key. `sdpa_kernel` acts on the whole process, and may have left no CPU kernel to try."""
    x = _numbers(1, 1, 3, 4)
    q, scores = x[:, :, :2], _scores(x)
    if not (torch.backends.cuda.flash_sdp_enabled() or torch.backends.cuda.math_sdp_enabled()):
        return True
    causal = function(q, x, x, is_causal=True)
    visible = scores.isfinite() & torch.tensor([[False], [True]])  # The first query sees no key, and must get zeros.
    masked = [function(q, x, x, mask) for mask in (visible, visible.float().log())]
    expected = scores.softmax(-1) @ x
    return _is_close(causal, expected) and all(_is_close(y, expected * visible.any(-1, True)) for y in masked)


@assumption(
    "torch",
    "scaled_dot_product_attention",
    purpose="defines the results of Headwise's function of that name, and of the switch",
    otherwise="its calls stay with PyTorch",
)
def ATTENTION() -> bool:
    return _is_attention(stock_attention)


@assumption("torch", "nn.MultiheadAttention", purpose="defines our layer's results", otherwise="its own forward runs")
def LAYER() -> bool:
    """A setting that Headwise's forward does not read could change the result, so the constructor may gain none."""
    known = "embed_dim num_heads dropout bias add_bias_kv add_zero_attn kdim vdim batch_first device dtype"
    layer, x = nn.MultiheadAttention(4, 1, bias=False, device="meta"), _numbers(3, 4)
    one, scores = torch.eye(4, dtype=x.dtype), _scores(x)
    layer.load_state_dict({"in_proj_weight": one.repeat(3, 1), "out_proj.weight": one}, assign=True)
    # The padding hides the last key, and the mask what else a causal one would.
    padding = torch.tensor([False, False, True])
    output, weights = cast(Any, layer).forward(x[:2], x, x, padding, attn_mask=scores.isinf() & ~padding)
    has_known_settings = set(inspect.signature(nn.MultiheadAttention).parameters) <= set(known.split())
    return has_known_settings and _is_close(weights, scores.softmax(-1)) and _is_close(output, weights @ x)


def register_quantization(layer: type) -> None:
    """Static quantization looks a layer's exact type up, and puts PyTorch's quantizable layer in its place."""
    if QUANTIZATION.unsupported_reason():
        return

    class Quantizable(_quantized_types()[nn.MultiheadAttention]):  # type: ignore[misc]
        @classmethod
        def from_float(cls, other: Any) -> Any:
            stock = copy.copy(other)
            stock.__class__ = nn.MultiheadAttention  # It takes no other.
            return _quantized_types()[nn.MultiheadAttention].from_float(stock)

    _quantized_types()[layer] = Quantizable


def _quantized_types() -> Any:
    return torch.ao.quantization.get_default_custom_config_dict()["float_to_observed_custom_module_class"]


@assumption(
    "torch", "its table of layers to quantize", purpose="lists our layer too", otherwise="our layer is not quantized"
)
def QUANTIZATION() -> bool:
    return _quantized_types() is _quantized_types() and hasattr(_quantized_types()[nn.MultiheadAttention], "from_float")


# The switch, which replaces the CPU kernels of these operators.


def _operator(name: str, purpose: str, positional: str, behaves: Callable[[Any], bool] = bool) -> Assumption:
    """A kernel gets the positional arguments by their places. It sees for itself if a call has a new keyword."""

    def check() -> bool:
        operator = getattr(torch.ops.aten, name).default
        names = [x.name for x in operator._schema.arguments if not x.kwarg_only]
        return names == positional.split() and behaves(operator)

    return Assumption("torch", f"aten::{name}", purpose, "the switch leaves that operator to PyTorch", check)


def decomposed_attention(*arguments: Any, **keywords: Any) -> Any:
    """PyTorch's own kernel of `aten::scaled_dot_product_attention`, which the switch hides on the CPU."""
    key = torch.DispatchKey.CompositeImplicitAutograd
    return torch.ops.aten.scaled_dot_product_attention.default._op_dk(key, *arguments, **keywords)


def forget_attention_kernel() -> None:
    """The compiler's own dispatcher remembers which kernel each operator had."""
    torch.ops.aten.scaled_dot_product_attention.default._dispatch_cache.clear()


def is_in_compiler() -> bool:
    """Also in the compiler's later passes, where `torch.compiler.is_compiling` may be False."""
    return torch._guards.CompileContext.try_get() is not None


#: Autograd numbers its nodes in the order that a thread makes them.
next_node_number: Callable[[], int] = find("torch:autograd._get_sequence_nr")


def running_node_number() -> int | None:
    """None outside a backward pass."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def _can_be_switched(_: Any) -> bool:
    forget_attention_kernel()
    x, number = _numbers(1).requires_grad_(), next_node_number()
    is_numbered = (-x).grad_fn._sequence_nr() == number and running_node_number() is None  # type: ignore[union-attr]
    return is_numbered and not is_in_compiler() and _is_attention(decomposed_attention)


def _gives_natural_lse(operator: Any) -> bool:
    x = _numbers(1, 1, 3, 4)
    output, lse = operator(x[:, :, :2], x, x, 0.0, True)
    return _is_close(output, _scores(x).softmax(-1) @ x) and _is_close(lse, _scores(x).logsumexp(-1))


def _hides_where_true(operator: Any) -> bool:
    x, zeros = _numbers(1, 3, 4), torch.zeros(12, dtype=torch.float32)
    one, mask = torch.eye(4, dtype=x.dtype), torch.ones(3, 3, dtype=torch.bool).triu(1)
    output, _ = operator(x, x, x, 4, 1, one.repeat(3, 1), zeros, one, zeros[:4], mask, False, True, 0)
    return _is_close(output[:, :2], _scores(x).softmax(-1) @ x)


_FLASH = "cum_seq_q cum_seq_k max_q max_k dropout_p is_causal"
SWITCH = _operator(
    "scaled_dot_product_attention",
    "takes eager calls",
    "query key value attn_mask dropout_p is_causal",
    _can_be_switched,
)
FUSED_FORWARD = _operator(
    "_scaled_dot_product_flash_attention_for_cpu",
    "takes the calls of compiled programs",
    "query key value dropout_p is_causal",
    _gives_natural_lse,
)
FUSED_BACKWARD = _operator(
    "_scaled_dot_product_flash_attention_for_cpu_backward",
    "takes their backward passes",
    "grad_out query key value out logsumexp dropout_p is_causal",
)
NATIVE_LAYER = _operator(
    "_native_multi_head_attention",
    "takes nn.MultiheadAttention in eval mode",
    "query key value embed_dim num_head qkv_weight qkv_bias proj_weight proj_bias mask need_weights "
    "average_attn_weights mask_type",
    _hides_where_true,
)
FLASH_FORWARD = _operator(
    "_flash_attention_forward", "takes varlen_attn", f"query key value {_FLASH} return_debug_mask"
)
FLASH_BACKWARD = _operator(
    "_flash_attention_backward",
    "takes its backward pass",
    f"grad_out query key value out logsumexp {_FLASH} rng_state unused",
)
#: PyTorch 2.10 has no such operator.
FLASH_INTO = find("torch:ops.aten._flash_attention_forward_no_dropout_inplace") and _operator(
    "_flash_attention_forward_no_dropout_inplace",
    "takes varlen_attn_out",
    f"out query key value {_FLASH} return_debug_mask",
)


def unnested(nested: Any) -> tuple[Tensor, Tensor]:
    """The numbers of a contiguous nested tensor in a row, and the shape of each of its parts."""
    first = int(nested._nested_tensor_storage_offsets()[0])
    return nested.values()[first : first + nested.numel()], nested._nested_tensor_size()


def nested_like(nested: Any, numbers: Tensor) -> Tensor:
    """The reverse, without a copy."""
    shapes = nested._nested_tensor_size()
    counts = shapes.prod(1)
    return torch._nested_view_from_buffer(numbers, shapes, nested._nested_tensor_strides(), counts.cumsum(0) - counts)


@assumption("torch", "its nested tensors", purpose="reads an encoder's batch", otherwise="they stay with PyTorch")
def NESTED() -> bool:
    x = _numbers(3, 4)
    nested = torch.nested.as_nested_tensor([x[:1], x[1:]])
    numbers, shapes = unnested(nested)
    return shapes.tolist() == [[1, 4], [2, 4]] and torch.equal(nested_like(nested, -numbers)[1], -x[1:])


# Checkpoints without reentry, which `capture` finds by the frames of `torch.utils.checkpoint` on the stack.

#: The attribute of a checkpoint's state that holds the function to run again.
RECOMPUTE = "recompute_fn"


def checkpoint_states(frame: FrameType) -> list[Any]:
    """During the first run, the state lies in a generator that waits for that run to end."""
    waiting = [x.gi_frame for x in frame.f_locals.values() if inspect.isgenerator(x) and x.gi_frame]
    return [x for each in waiting for x in each.f_locals.values() if type(x).__name__ == "_CheckpointFrame"]


def is_recomputing(frame: FrameType) -> bool:
    return frame.f_code.co_name == "unpack_hook"


@assumption(
    "torch",
    "the state of its checkpoints",
    purpose="lets capture change the same heads in a checkpoint's second run",
    otherwise="capture cannot change heads inside a checkpoint",
)
def CHECKPOINTS() -> bool:
    seen: list[int] = []

    def frames() -> list[FrameType]:
        return [x for x, _ in traceback.walk_stack(None) if x.f_globals.get("__name__") == checkpoint.__module__]

    def repeat(function: Callable[..., Any], *x: Any) -> Any:
        seen.append(sum(map(is_recomputing, frames())))
        return function(*x)

    def run(x: Tensor) -> Tensor:
        for state in [state for frame in frames() for state in checkpoint_states(frame)]:
            setattr(state, RECOMPUTE, partial(repeat, getattr(state, RECOMPUTE)))
        return x.sin()

    checkpoint(run, _numbers().requires_grad_(), use_reentrant=False, preserve_rng_state=False).backward()
    return seen == [1]

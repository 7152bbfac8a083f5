"""Every private name of PyTorch's that Headwise uses, and what it assumes of the parts that it stands in for.

A missing name is never an error here. It fails the check of the assumption that needs it, and callers ask that first.
"""

import ctypes
import sys
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad, profiler

from .. import _core
from .._engine.hosts import assumption, constant_when_compiled, too_old_reason
from .._engine.options import Options


def _find(path: str, default: Any = None) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return default


def _numbers(*shape: int) -> Tensor:
    """An input for a check, which may not draw random numbers."""
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).sin().view(shape)


# What the kernels need before they may take any tensor.

_count_dispatch_modes = _find("_C._len_torch_dispatch_stack")
_has_transforms = _find("_C._are_functorch_transforms_active")
_list_transforms = _find("_C._functorch.get_interpreter_stack")
_has_storage = _find("_C._has_storage")
_is_any_autocast_on = _find("_C._is_any_autocast_enabled")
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
    with _find("utils._python_dispatch.TorchDispatchMode")(), torch.autocast("cpu"):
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
    return _count_dispatch_modes() > 0 or _has_transforms() or torch.jit.is_tracing()  # type: ignore[attr-defined]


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
assert_async: Callable[[Tensor, str], None] = _find("_assert_async", _assert_now)
#: Not by its name in `torch.nn.functional`, to which users assign Headwise's function.
stock_attention = _find("_C._nn.scaled_dot_product_attention", nn.functional.scaled_dot_product_attention)


@assumption("torch", "torch_parallel_for", purpose="lends its threads", otherwise="the kernels use their own threads")
def THREADS() -> bool:
    """Two functions of PyTorch's stable C API, which the extension of its Python package links to."""
    library = ctypes.CDLL(torch._C.__file__)
    functions = (library.torch_parallel_for, library.torch_get_num_threads)
    _core.use_torch_threads(*(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions))
    return bool(library.torch_get_num_threads(ctypes.byref(ctypes.c_uint32())) == 0)


# Derivatives.

_SingleLevelFunction: Any = _find("autograd.function._SingleLevelFunction")
_single_level = _find("_functorch.utils.enable_single_level_autograd_function")
_below_autograd = _find("_C._AutoDispatchBelowAutograd")
_KEYS_BELOW_AUTOGRAD = _find("_C._after_autograd_keyset")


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

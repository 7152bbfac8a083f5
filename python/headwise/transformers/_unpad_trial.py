"""Runs small batches through a model with and without packing, which finds what the names of its layers do not show."""

import copy
import functools
import inspect
from collections import OrderedDict
from collections.abc import Iterator
from types import MethodType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from ._unpad_heads import IGNORED_LABEL, LabelShifts, Pooling, end_token
from ._unpadded import Forward, ModelForward

#: Padding on the right, nowhere, on the left and inside.
_TRIALS = (("11111111111", "11110000000", "11001110100"), ("00000111111", "11111111100", "01100111011"))
#: The modules of PyTorch whose layers pass a tensor on, and take note of its range or round it.
_OBSERVERS = {"torch.ao.quantization.observer", "torch.ao.quantization.fake_quantize"}


class UnsupportedError(Exception):
    """Its argument says why a model cannot be unpadded."""


class Findings(NamedTuple):
    pooling: Pooling = None
    label_shifts: LabelShifts = None


def twin_of(model: PreTrainedModel) -> PreTrainedModel:
    """A copy for trials. It shares the weights, but has configs of its own, and none of the hooks."""
    twin: PreTrainedModel = _twin(model, {}).eval()
    for config in (x for part in twin.modules() if isinstance(x := getattr(part, "config", None), PreTrainedConfig)):
        vars(config).update(use_cache=False, output_attentions=False, output_router_logits=False)
        if getattr(config, "pad_token_id", 0) is None:  # A decoder's classifier takes no batch without one.
            config.pad_token_id = 0
    return twin


def _twin(module: Any, memo: dict[int, Any]) -> Any:
    if id(module) not in memo:
        twin = memo[id(module)] = object.__new__(type(module))
        for name, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                value = copy.deepcopy(value, memo)
            elif name == "_modules":
                value = {key: x if x is None else _twin(x, memo) for key, x in value.items()}
            elif isinstance(value, dict):
                value = OrderedDict() if "hooks" in name else copy.copy(value)
            if name not in ("forward", "_compiled_call_impl", "_output_capturing_hooks_installed"):
                vars(twin)[name] = value
        if (forward := _forward_of_twin(module, twin)) is not None:
            twin.forward = forward
    return memo[id(module)]


def _forward_of_twin(module: Any, twin: Any) -> Any:
    """None if its class's own will do."""
    # Rounding by the range of the whole batch, padding included, would hide whether the tokens mix.
    if type(module).__module__ == "torch.ao.nn.quantized.dynamic.modules.linear":
        return functools.partial(nn.functional.linear, weight=module.weight().dequantize(), bias=module.bias())
    if any(kind.__module__ in _OBSERVERS for kind in type(module).__mro__):
        return lambda x: x
    # accelerate fetches offloaded weights in a `forward` that takes the module, and then calls its `_old_forward`.
    forward = vars(module).get("forward")
    forward = forward.replaced if isinstance(forward, Forward) else forward
    if "_hf_hook" in vars(module) and isinstance(forward, functools.partial):
        twin._old_forward = MethodType(type(module).forward, twin)
        return functools.partial(forward.func, twin)
    return None


def _trial_inputs(model: PreTrainedModel) -> Iterator[dict[str, Tensor]]:
    config = model.config.get_text_config()
    # An offloaded model's hooks move its inputs to where it runs.
    device = "cpu" if model.device.type == "meta" else model.device
    for rows, has_filler in zip(_TRIALS, (True, False), strict=True):
        real = torch.tensor([[x == "1" for x in row] for row in rows])
        # Low numbers are often special tokens.
        bounds = config.vocab_size // 4, config.vocab_size // 2 + 1
        tokens = torch.randint(*bounds, real.shape, generator=torch.Generator().manual_seed(0))
        if has_filler and getattr(config, "pad_token_id", None) in range(config.vocab_size):
            tokens = tokens.where(real, config.pad_token_id)
        elif not has_filler:  # Tokens that a head may look for, in the padding.
            tokens[1, -2], tokens[2, 3] = max(end_token(config), 0), bounds[1]
        yield {"input_ids": tokens.to(device), "attention_mask": real.long().to(device)}


def _refuse(reason: str) -> NoReturn:
    raise UnsupportedError(reason)


def takes(model: PreTrainedModel, *names: str) -> bool:
    """Whether it can be called with these keywords alone."""
    try:
        inspect.signature(type(model).forward).bind(model, **dict.fromkeys(names))
    except TypeError:
        return False
    return True


def _call(model: PreTrainedModel, inputs: dict[str, Any], packs: bool) -> dict[str, Any]:
    forward: ModelForward = model.forward
    if type(model).__name__.endswith("ForMultipleChoice"):
        inputs = {name: x[None] for name, x in inputs.items()}
    inputs = inputs | {name: True for name in ("output_hidden_states", "return_dict") if takes(model, *inputs, name)}
    run = forward.new_run((), inputs, may_pack=packs)
    run.decline = _refuse
    output = forward.call(run, (), inputs)
    if packs and run.packing is None:
        _refuse("its layers are not given the padding")
    if isinstance(output, dict):
        return dict(output)
    return {f"output {index}": x for index, x in enumerate(output if isinstance(output, (tuple, list)) else [output])}


def _outputs(model: PreTrainedModel, inputs: dict[str, Tensor], packs: bool) -> dict[str, Tensor]:
    found = _call(model, inputs, packs)
    found |= {f"hidden_states[{index}]": x for index, x in enumerate(found.get("hidden_states") or ())}
    return {name: x for name, x in found.items() if isinstance(x, Tensor) and x.is_floating_point()}


def _differing_output(model: PreTrainedModel, inputs: dict[str, Tensor], expected: dict[str, Tensor]) -> str | None:
    tolerance = 1e-4 if model.dtype.itemsize >= 4 else 4 * torch.finfo(model.dtype).eps
    real, actual = inputs["attention_mask"].bool(), _outputs(model, inputs, packs=True)
    for name in expected:
        x, y = (z[real] if z.shape[:2] == real.shape else z for z in (expected[name], actual[name]))
        if x.shape != y.shape or not (x - y).abs().max() <= tolerance * x.abs().max():
            return name
    return None


def _label_shifts(model: PreTrainedModel, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> LabelShifts:
    """A loss that shifts its labels ignores the first of each row. Most decoders' do, but not BART's."""
    if "logits" not in outputs:
        return None
    if outputs["logits"].shape[:2] != inputs["input_ids"].shape:
        return ()
    losses = []
    for first in (0, 1):
        labels = torch.full_like(inputs["input_ids"], IGNORED_LABEL)
        labels[:, 0] = first
        try:
            losses.append(_call(model, inputs | {"labels": labels}, packs=False)["loss"].mean())
        except Exception:  # It takes no labels, or other ones.
            return None
        if losses[-1].isnan():  # The mean of nothing.
            return (1,) if first == 0 else None
    return (0,) if losses[0] != losses[1] else None


def _findings(twin: PreTrainedModel) -> Findings:
    trials = [(inputs, _outputs(twin, inputs, packs=False)) for inputs in _trial_inputs(twin)]
    poolings: tuple[Pooling, ...] = (None, "first", "last", "end", "highest", "final", "both ends")
    for pooling in poolings:
        twin.forward.pooling = pooling
        name = next(filter(None, (_differing_output(twin, *trial) for trial in trials)), None)
        if name is None:
            return Findings(pooling, _label_shifts(twin, *trials[0]))
    _refuse(f"its tokens mix outside attention, or it reads the padding: {name} differs in a trial")


def try_out(twin: PreTrainedModel) -> Findings:
    """`twin` has been given the `forward` methods of an unpadded model.

    Raises:
        UnsupportedError: If packing changes its outputs at the real tokens, or fails.
    """
    device = "cpu" if twin.device.type == "meta" else twin.device.type
    try:
        with torch.no_grad(), torch.random.fork_rng([]), torch.autocast(device, enabled=False):
            return _findings(twin)
    except UnsupportedError:
        raise
    except Exception as error:
        raise UnsupportedError(f"a trial on a padded batch failed with {type(error).__name__}: {error}") from error

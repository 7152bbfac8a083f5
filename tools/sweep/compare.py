"""One model class under both names, in every mode."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import headwise
import headwise.transformers
from headwise._engine import fallback
from headwise.transformers._cache import generation

from .configs import small_settings
from .inputs import BATCH, LENGTH, candidates, padding

MOST_PARAMETERS = 120_000_000
#: Of the largest output. Rounding stays far below, and a wrong mask lies far above.
TOLERANCE = 1e-3
#: The deviation of a layer's outputs, for inputs of deviation 1.
GAIN = 1.2

# The caches of these tiny models would otherwise never grow in place.
generation.LEAST_GROWN_BYTES = 0


class Outcome(NamedTuple):
    #: A key of the legend of the check's page, in lists.py.
    verdict: str
    detail: str = ""


class PassThrough(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def build(model_class: Any, config: Any, implementation: str, gain: float = GAIN) -> Any:
    """With weights large enough that attention is far from uniform, and no gate shut."""
    torch.manual_seed(0)
    model = model_class._from_config(copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point() and parameter.dim() > 1 and parameter.numel() > 0:
                parameter.normal_(0, gain * parameter[0].numel() ** -0.5)
            elif parameter.is_floating_point():
                parameter += 0.2 * torch.randn_like(parameter)
    return model.eval()


def _tensors(result: Any) -> Iterator[torch.Tensor]:
    if isinstance(result, torch.Tensor) and result.is_floating_point():
        yield result
    elif isinstance(result, (Mapping, list, tuple)):
        for name, part in result.items() if isinstance(result, Mapping) else enumerate(result):
            if not str(name).endswith("attentions"):  # Some models return eager's maps unasked.
                yield from _tensors(part)


@torch.no_grad()
def run(call: Callable[..., Any], inputs: dict[str, Any]) -> list[torch.Tensor]:
    """The outputs at real tokens."""
    torch.manual_seed(1)
    results = list(_tensors(call(**copy.deepcopy(inputs))))
    if (mask := inputs.get("attention_mask")) is None or mask.shape != (BATCH, LENGTH):
        return results
    return [x[mask.bool()] if x.shape[:2] == mask.shape else x for x in results]


def difference(ours: list[torch.Tensor], eager: list[torch.Tensor]) -> float:
    """Infinite if the shapes differ, or if there is nothing to compare."""
    if not eager or [x.shape for x in ours] != [x.shape for x in eager]:
        return math.inf
    worst = 0.0
    for x, y in zip(ours, eager, strict=True):
        usable = y.abs() < 1e30
        if usable.any():
            worst = max(
                worst, float(((x - y)[usable].abs().max() / y[usable].abs().max().clamp(min=1e-6)).nan_to_num(1e9))
            )
    return worst


def _modes(model: Any, inputs: dict[str, Any], compiles: bool) -> Iterator[tuple[str, Callable[[Any], Any]]]:
    variants = {"padded": inputs, "unpadded": {name: x for name, x in inputs.items() if name != "attention_mask"}}

    def watched(model: Any, given: dict[str, Any]) -> Any:
        with PassThrough():
            return run(model, given)

    def compiled(model: Any) -> Any:
        torch._dynamo.reset_code_caches()
        return run(torch.compile(model, backend="eager"), inputs)

    def generated(model: Any, cache: str | None) -> Any:
        given = {name: x for name, x in inputs.items() if name != "decoder_input_ids"}
        if "attention_mask" in given and "decoder_input_ids" not in inputs:
            given["attention_mask"] = padding("left")
        settings = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1, "use_cache": True}
        settings |= {"output_logits": True, "return_dict_in_generate": True}
        return run(lambda **x: model.generate(**x, **settings, cache_implementation=cache)["logits"], given)

    for name, given in variants.items() if "attention_mask" in inputs else [("unpadded", inputs)]:
        yield name, lambda model, given=given: run(model, given)  # type: ignore[misc]
        yield f"{name}, dispatch mode", lambda model, given=given: watched(model, given)  # type: ignore[misc]
    if model.can_generate():
        yield "cached", lambda model: generated(model, None)
        yield "static cache", lambda model: generated(model, "static")
    if compiles:
        yield "compiled", compiled


def first_that_runs(model_class: Any, gain: float) -> tuple[Any, Any, dict[str, Any] | None]:
    """A config, its eager model, and inputs, which are None if no guess fits. Raises if no config does."""
    built, failure = None, Exception("no small configuration")
    for settings in small_settings(model_class.config_class):
        try:
            config = model_class.config_class.from_dict(copy.deepcopy(settings))
            with torch.device("meta"):
                sketch = model_class._from_config(copy.deepcopy(config), attn_implementation="eager")
            if sum(x.numel() for x in sketch.parameters()) > MOST_PARAMETERS:
                continue
            built = config, build(model_class, config, "eager", gain)
            guesses = list(candidates(built[1]))
        except Exception as error:
            failure = error
            continue
        for inputs in guesses:
            try:
                if any(x.isfinite().any() for x in run(built[1], inputs)):
                    return *built, inputs
            except Exception:
                continue
    if built is None:
        raise failure
    return *built, None


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def loading_fault(model_class: Any) -> Outcome | None:
    """What cannot be made small must still load at its full size, without weights, if it does under eager."""
    for implementation in ("eager", "headwise"):
        try:
            with torch.device("meta"):
                model_class._from_config(model_class.config_class(), attn_implementation=implementation)
        except Exception as error:
            return None if implementation == "eager" else Outcome("wrong", f"loading: {summary(error)}")
    return None


def is_chaotic(model: Any, inputs: dict[str, Any]) -> bool:
    """Whether a change in the last bit of its weights is enough to move its outputs, as in a very deep model."""
    before = run(model, inputs)
    for parameter in model.parameters():
        parameter.data *= 1 + 1e-7 * torch.randn(parameter.shape)
    return difference(run(model, inputs), before) > TOLERANCE / 10


def compare(model_class: Any, compiles: bool = True, gain: float = GAIN) -> Outcome:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            config, eager, inputs = first_that_runs(model_class, gain)
        except Exception as error:
            return loading_fault(model_class) or Outcome("not built", summary(error))
        fallback._reported.clear()
        try:
            ours = build(model_class, config, "headwise", gain)
        except Exception as error:
            return Outcome("wrong", f"loading: {summary(error)}")
        if inputs is None:
            return Outcome("not built", "it loads, but no guess at its inputs fits")
        before = headwise.call_counts()["forward"]
        faults = [
            fault
            for mode in _modes(ours, inputs, compiles and ours.config._attn_implementation != "eager")
            if (fault := _fault(*mode, ours, eager))
        ]
        is_served = headwise.call_counts()["forward"] > before
    if faults and all("off by" in fault for fault in faults) and is_chaotic(eager, inputs):
        return compare(model_class, compiles, gain / 6) if gain == GAIN else Outcome("not built", "it is chaotic")
    warned = [str(x.message) for x in caught if issubclass(x.category, headwise.FallbackWarning)]
    if len(warned) > 1 or not (is_served or warned):
        faults.append(f"{len(warned)} warnings")
    if faults:
        return Outcome("wrong", "; ".join(faults))
    return Outcome("served" if not warned else "served in part" if is_served else "left to eager", "".join(warned))


def _fault(name: str, mode: Callable[[Any], Any], ours: Any, eager: Any) -> str | None:
    """A mode that fails under eager too is no fault."""
    try:
        actual = mode(ours)
    except Exception as error:
        actual = error
    try:
        # Compiling takes the most time, and is needed for eager only to explain a difference.
        if (
            name == "compiled"
            and not isinstance(actual, Exception)
            and difference(actual, _uncompiled(mode, eager)) <= TOLERANCE
        ):
            return None
        expected = mode(eager)
    except Exception:
        return None
    if isinstance(actual, Exception):
        return f"{name}: {summary(actual)}"
    found = difference(actual, expected)
    return None if found <= TOLERANCE else f"{name}: off by {found:.0e}"


def _uncompiled(mode: Callable[[Any], Any], model: Any) -> Any:
    with torch.compiler.set_stance("force_eager"):
        return mode(model)

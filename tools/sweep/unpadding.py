"""One model class with and without `unpad`, on other batches than those of `unpad`'s own trial."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any
from unittest import mock

import torch
from transformers import PreTrainedConfig

import headwise.transformers
from headwise.transformers._unpad import groups, split
from headwise.transformers._unpad.run import PaddedRunWarning

from .compare import GAIN, TOLERANCE, Outcome, difference, first_that_runs, is_chaotic, run, summary
from .inputs import BATCH, LENGTH, padding


def _longer(x: Any, times: int) -> Any:
    is_per_token = isinstance(x, torch.Tensor) and x.shape[:2] == (BATCH, LENGTH)
    return x.repeat(1, times, *[1] * (x.dim() - 2)) if is_per_token else x


def _calls(model: Any, inputs: dict[str, Any]) -> Iterator[tuple[str, Callable[[Any], list[torch.Tensor]]]]:
    """Each gives a model's outputs at the real tokens."""
    scattered = torch.ones(BATCH, LENGTH, dtype=torch.long)
    scattered[0, 2:6] = scattered[1, 1::3] = 0
    for side, mask in {"right": padding("right"), "left": padding("left"), "scattered": scattered}.items():
        yield side, partial(run, inputs=inputs | {"attention_mask": mask})

    # Longer than `unpad`'s trial, and than the blocks and windows of most small models.
    long = {name: _longer(x, 6) for name, x in inputs.items()}
    real = torch.arange(6 * LENGTH) < torch.tensor([[6 * LENGTH], [23]])

    def on_long_rows(model: Any, real: torch.Tensor) -> list[torch.Tensor]:
        return [x[real] if x.shape[:2] == real.shape else x for x in run(model, long | {"attention_mask": real.long()})]

    yield "long, right", partial(on_long_rows, real=real)
    yield "long, left", partial(on_long_rows, real=real.flip(1))

    def generated(model: Any) -> list[torch.Tensor]:
        mask = padding("right" if model.config.is_encoder_decoder else "left")
        settings: dict[str, Any] = {
            "max_new_tokens": 3,
            "min_new_tokens": 3,
            "do_sample": False,
            "num_beams": 1,
            "use_cache": True,
        }
        settings |= {"output_logits": True, "return_dict_in_generate": True, "attention_mask": mask}
        return run(lambda **x: model.generate(**x, **settings)["logits"], {"input_ids": inputs["input_ids"]})

    if model.can_generate():
        yield "generate", generated


def _fault(ours: Any, eager: Any, call: Callable[[Any], Any], expected: list[torch.Tensor]) -> str | None:
    try:
        # A model as small as this would not be worth splitting.
        with mock.patch.object(split, "call_cost", lambda model: 0 * groups.call_cost(model)):
            actual = call(ours)
    except Exception as error:
        return summary(error)
    found = difference(actual, expected)
    if found > TOLERANCE:  # A head may pool a padding token that sees no key. Under eager that token reads them all.
        switched = copy.deepcopy(eager)
        switched.set_attn_implementation("headwise")
        found = difference(actual, call(switched))
    return None if found <= TOLERANCE else f"off by {found:.0e}"


def compare(model_class: Any, gain: float = GAIN) -> Outcome:
    with warnings.catch_warnings(record=True) as declined:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", PaddedRunWarning)
        try:
            _, eager, inputs = first_that_runs(model_class, gain)
        except Exception as error:
            return Outcome("not built", summary(error))
        for module in eager.modules():
            if isinstance(getattr(module, "config", None), PreTrainedConfig):
                vars(module.config).update(use_cache=False, output_router_logits=False)
        try:
            ours = headwise.transformers.unpad(copy.deepcopy(eager))
        except Exception as error:
            return Outcome("refused" if "cannot unpad" in str(error) else "wrong", summary(error))
        if inputs is None or "attention_mask" not in inputs or inputs["attention_mask"].shape != (BATCH, LENGTH):
            return Outcome("not built", "no guess at its inputs has padding")
        cases = {}
        for side, call in _calls(eager, inputs):
            with suppress(Exception):  # Some models take no left or scattered padding under eager either.
                cases[side] = call, call(eager)
        if not cases:
            return Outcome("not built", "eager runs on no padded batch")
        faults = [f"{side}: {fault}" for side, case in cases.items() if (fault := _fault(ours, eager, *case))]
        if faults and all("off by" in fault for fault in faults) and is_chaotic(eager, inputs):
            return compare(model_class, gain / 6) if gain == GAIN else Outcome("not built", "it is chaotic")
    if faults:
        return Outcome("wrong", "; ".join(faults))
    reasons = [x.message.args[0] for x in declined if isinstance(x.message, PaddedRunWarning)]
    return Outcome("padded" if len(reasons) >= len(cases) else "unpadded", "; ".join(set(reasons)))

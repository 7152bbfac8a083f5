"""One model class with and without `unpad`, on other batches than those of `unpad`'s own trial."""

import copy
import warnings
from contextlib import suppress
from typing import Any

import torch
from transformers import PreTrainedConfig

import headwise.transformers
from headwise.transformers._unpad_run import PaddedRunWarning

from .compare import GAIN, TOLERANCE, Outcome, difference, first_that_runs, is_chaotic, run, summary
from .inputs import BATCH, LENGTH, padding

MEANINGS = {
    "unpadded": "Unpadded",
    "refused": "Refused by `unpad`",
    "not built": "Not checked: the sweep found no small model and padded batch on which `eager` runs and is stable",
    "wrong": "Wrong",
}


def _masks() -> dict[str, torch.Tensor]:
    scattered = torch.ones(BATCH, LENGTH, dtype=torch.long)
    scattered[0, 2:6] = scattered[1, 1::3] = 0
    return {"right": padding("right"), "left": padding("left"), "scattered": scattered}


def _fault(ours: Any, eager: Any, inputs: dict[str, Any], expected: list[torch.Tensor]) -> str | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", PaddedRunWarning)
            actual = run(ours, inputs)
    except Exception as error:
        return summary(error)
    found = difference(actual, expected)
    if found > TOLERANCE and not inputs["attention_mask"][:, 0].all():
        # A head may pool a padding token that sees no key. Under eager that token reads them all.
        switched = copy.deepcopy(eager)
        switched.set_attn_implementation("headwise")
        found = difference(actual, run(switched, inputs))
    return None if found <= TOLERANCE else f"off by {found:.0e}"


def compare(model_class: Any, gain: float = GAIN) -> Outcome:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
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
        for side, mask in _masks().items():
            with suppress(Exception):  # Some models take no left or scattered padding under eager either.
                cases[side] = (given := inputs | {"attention_mask": mask}), run(eager, given)
        if not cases:
            return Outcome("not built", "eager runs on no padded batch")
        faults = [f"{side}: {fault}" for side, case in cases.items() if (fault := _fault(ours, eager, *case))]
        if faults and all("off by" in fault for fault in faults) and is_chaotic(eager, inputs):
            return compare(model_class, gain / 6) if gain == GAIN else Outcome("not built", "it is chaotic")
    return Outcome("wrong", "; ".join(faults)) if faults else Outcome("unpadded")

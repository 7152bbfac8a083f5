"""An .onnx file, in a stock session and in Headwise's."""

from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ...onnxruntime._files import load
from ..onnx_trial import convert, samples
from ..onnx_trial.sessions import Feeds, file_runner, rewriting_runner
from .comparison import Announce, compare
from .texts import Texts
from .verdict import Verdict

_LONGEST = 512


def _has_tokenizers() -> bool:
    """Its release 1.0 has another interface."""
    return find_spec("tokenizers") is not None and metadata.version("tokenizers").startswith("0.")


def _tokenized(model: ir.Model, file: Path, texts: Texts) -> list[Feeds]:
    """Each batch is padded to its longest text, unless the model's sizes are fixed."""
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # It raises nothing narrower.
        raise ValueError(f"{file} is not a tokenizer: {error}") from None
    shape = next(value.shape for value in model.graph.inputs if value.name == "input_ids") or [None, None]
    rows, length = (size if isinstance(size, int) else None for size in (shape[0], shape[1]))
    tokenizer.enable_truncation(length or min((tokenizer.truncation or {}).get("max_length", _LONGEST), _LONGEST))
    tokenizer.enable_padding(**(tokenizer.padding or {}) | {"length": length, "pad_to_multiple_of": None})
    batches = texts.batches()
    if rows:
        lines = [line for batch in batches for line in batch]
        batches = [[lines[(first + row) % len(lines)] for row in range(rows)] for first in range(0, len(lines), rows)]
    encoded = map(tokenizer.encode_batch, batches)
    return [
        samples.with_tokens(model, np.array([x.ids for x in batch]), np.array([x.attention_mask for x in batch]))
        for batch in encoded
    ]


def compare_onnx(path: Path, texts: Texts, rounds: int, announce: Announce) -> Verdict:
    model = load(path)
    mask, bits = samples.mask_name(model), convert.activation_bits(model)
    # On the hub, the model lies in a folder beside its tokenizer.
    tokenizer = next(
        (file for folder in path.absolute().parents[:2] if (file := folder / "tokenizer.json").is_file()), None
    )
    needs = {
        "the model has no input named input_ids": any(x.name == "input_ids" for x in model.graph.inputs),
        "there is no tokenizer.json beside it or in the folder above": tokenizer,
        "the package tokenizers<1 is not installed": _has_tokenizers(),
    }
    missing = [lack for lack, is_met in needs.items() if not is_met]
    if texts.are_given and missing:
        raise ValueError(f"{path} cannot run on --texts, since {', and '.join(missing)}")
    with file_runner(path, mask) as stock, rewriting_runner(path, mask) as ours:
        if tokenizer and not missing:
            batches, task = _tokenized(model, tokenizer, texts), f"ONNX Runtime runs {texts.describe_batches()}"
        else:
            announce("looking for inputs that the model takes")
            batches = [convert.first_that_runs(stock, samples.guesses(model, None))[0]]
            task = f"ONNX Runtime runs random {samples.describe(batches[0])}"
        if mask:
            real, slots = (sum(count(feeds[mask]) for feeds in batches) for count in (np.count_nonzero, np.size))
            task += f" ({1 - real / slots:.0%} padding)"
        del model
        found = compare(task, partial(stock.run, *batches), partial(ours.run, *batches), rounds, announce)
    unpad = "unpad=True" * found.ours.is_unpadded
    lines = (
        "import headwise.onnxruntime\n"
        f"session = headwise.onnxruntime.InferenceSession({str(path)!r}{unpad and ', '}{unpad})\n"
        f"# Or, if a library opens the session: headwise.onnxruntime.enable({unpad})"
    )
    return Verdict(found, bits, lines)

"""What a model's head and loss read of a padded batch, and what its outputs then hold at the padding."""

import inspect
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._model_code import vocabulary

IGNORED_LABEL = -100
#: A span's score at the padding. It loses to every real token's, and the sum of two is finite in float16.
_NO_ANSWER = -10_000.0
#: The arguments of a call that describe the text of its `attention_mask`, beside any labels.
_OF_ONE_TEXT = {"input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "position_ids"}

#: The token from which a model's head sums up a text. CLIP's is the first end token, or that of the highest number.
#: "last" is the last token that is no filler, and "final" the batch's last position, which SigLIP reads.
Pooling = Literal["first", "end", "highest", "last", "final", "both ends"] | None
_FIXED_POSITIONS: dict[Pooling, tuple[int, ...]] = {None: (), "first": (0,), "final": (-1,), "both ends": (0, -1)}
#: How many places before a label the token may stand that predicts it. Empty if a label is for a whole text, and None
#: if that is not known.
LabelShifts = tuple[int, ...] | None


def end_token(config: Any) -> int:
    """−1 if it has none, or several."""
    token = getattr(config, "eos_token_id", None)
    return token if isinstance(token, int) and 0 <= token < config.vocab_size else -1


def with_positions(real: Tensor, positions: Tensor | tuple[int, ...]) -> Tensor:
    """`real`, and true at `positions` too, which are the same for all rows or are `[batch, 1]`."""
    columns = torch.as_tensor(positions, dtype=torch.int64, device=real.device) % real.shape[1]
    return real.scatter(1, columns.expand(len(real), -1), True)


def pooled_positions(model: Any, pooling: Pooling, tokens: Tensor | None) -> Tensor | tuple[int, ...]:
    """transformers finds the last token by its number, and not by the mask."""
    if pooling in _FIXED_POSITIONS:
        return _FIXED_POSITIONS[pooling]
    config = model.config.get_text_config()
    filler = getattr(config, "pad_token_id", None)
    if tokens is None or (pooling == "last" and filler is None):
        return (-1,)
    tokens = tokens.reshape(-1, tokens.shape[-1])
    if pooling != "last":
        return torch.argmax(tokens if pooling == "highest" else (tokens == end_token(config)).int(), 1, keepdim=True)
    return torch.argmax(torch.arange(tokens.shape[1], device=tokens.device) * (tokens != filler), 1, keepdim=True)


def padding_in_loss(model: Any, arguments: Mapping[str, Any], shifts: LabelShifts, real: Tensor) -> str | None:
    """Why the loss of a call would change if the tokens outside `real` were not computed."""
    if arguments.get("start_positions") is not None:
        return "the loss of an answer's span counts the padding"
    if (chosen := arguments.get("logits_to_keep")) is not None:
        real = real[:, -chosen:] if isinstance(chosen, int) else real[:, chosen.cpu()]
    for name, labels in arguments.items():
        if "label" not in name or not isinstance(labels, Tensor):
            continue
        if labels.shape[:2] != real.shape and labels.numel() != real.numel():
            continue
        counts = (labels.to(real.device) != IGNORED_LABEL).reshape(*real.shape, -1).any(-1)
        unknown = (0, 1) if name != "shift_labels" and model.can_generate() else (0,)
        for shift in shifts if name == "labels" and shifts is not None else unknown:
            from_padding = counts[:, shift:] & ~real[:, : real.shape[1] - shift]
            if shift and from_padding.any() and not (counts & ~real)[:, shift:].any():
                return (
                    "the label of the first real token after the padding is predicted from a padding token; "
                    f"pad on the right, or set that token's entry in {name} to {IGNORED_LABEL} too"
                )
            if from_padding.any():
                return f"a label is predicted from a padding token; set those {name} to {IGNORED_LABEL}"
    return None


def takes_another_text(model: Any, arguments: Mapping[str, Any], shape: torch.Size) -> bool:
    """Whether a model is given more of this `[batch, length]` than one text, and so may return that."""
    if model.config.is_encoder_decoder:
        return True
    return not type(model).forward.__module__.startswith("transformers.") and any(
        isinstance(x, Tensor) and x.shape[:2] == shape and name not in _OF_ONE_TEXT and "label" not in name
        for name, x in arguments.items()
    )


def _finds_spans(kind: Any) -> bool:
    return "start_logits" in vocabulary(kind) or "start_positions" in inspect.signature(kind.forward).parameters


def without_answers_in_padding(model: nn.Module, output: Any, real: Tensor) -> Any:
    """An answer is the span with the highest scores, and real tokens' scores may all be negative."""

    def lowered(x: Any) -> Any:
        is_score = isinstance(x, Tensor) and x.is_floating_point() and x.shape == real.shape
        return x.where(real.to(x.device), _NO_ANSWER) if is_score else x

    if isinstance(output, dict):
        for name in {"start_logits", "end_logits"} & output.keys():
            output[name] = lowered(output[name])
    elif isinstance(output, tuple) and _finds_spans(type(model)):
        return tuple_like(output, [lowered(x) for x in output])
    return output


def with_zeros_at_padding(output: Any, kept: Tensor, done: list[Tensor]) -> Any:
    """For each `[batch, length, size]` in `output`, except those of `done`, which have their zeros."""
    copies: dict[int, Tensor] = {}

    def zeroed(x: Any) -> Any:
        if type(x) is tuple:
            # A copy of a hidden state would not lie on the path to the loss, and would get no gradient.
            return tuple(copies.get(id(y), y) if getattr(y, "requires_grad", True) else zeroed(y) for y in x)
        if not isinstance(x, Tensor) or x.dim() != 3 or x.shape[:2] != kept.shape:
            return x
        if id(x) not in copies and not any(x is y for y in done):
            copies[id(x)] = x.where(kept[..., None].to(x.device), 0)
        return copies.get(id(x), x)

    def without_queries(x: Any) -> Any:
        """Maps that need a gradient stay the very tensors too."""
        is_plain = isinstance(x, Tensor) and x.dim() == 4 and x.shape[::2] == kept.shape and not x.requires_grad
        return x.where(kept[:, None, :, None].to(x.device), 0) if is_plain else x

    if isinstance(output, dict):
        for name, value in list(output.items()):
            is_map = name == "attentions" and type(value) is tuple
            output[name] = tuple(map(without_queries, value)) if is_map else zeroed(value)
        return output
    return tuple_like(output, [zeroed(x) for x in output]) if isinstance(output, tuple) else zeroed(output)


def tuple_like(output: Any, parts: list[Any]) -> Any:
    """A named tuple stays one."""
    return getattr(output, "_make", type(output))(parts)

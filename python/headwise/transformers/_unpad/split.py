"""Runs one call of a backbone packed or in groups, or says why it cannot skip its padding."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from ..._engine import hooks
from ...torch._compat import is_transformed
from .. import _compat
from .._loading import AVERAGES
from .._masks import is_all_real
from .arguments import UnsupportedError, cut_argument, first_columns, lists_by_row, only_rows_of
from .groups import Group, call_cost, ends_of, plan_groups
from .heads import padding_in_loss
from .holders import is_users
from .outputs import Joiner, empty_cache_like, is_joinable, parts_of
from .packing import run_packed
from .run import Run, Tokens


class MaskIsNotPlainError(UnsupportedError):
    """The model around the backbone may have built it."""


def _is_on(run: Run, flag: str) -> bool:
    given = run.arguments.get(flag)
    value = getattr(run.model.config, flag, False) if given is None else given
    return value is not None and value is not False


def _given_cache(arguments: Mapping[str, Any]) -> tuple[str, Any]:
    return next(((name, x) for name, x in arguments.items() if isinstance(x, Cache)), ("", None))


def _real_tokens(arguments: Mapping[str, Any]) -> Tensor | None:
    """`[batch, length]` booleans on the CPU, or None if the call has no padding, of its own or of its encoder."""
    mask, encoder_mask = arguments.get("attention_mask"), arguments.get("encoder_attention_mask")
    tokens = arguments.get("inputs_embeds") if arguments.get("input_ids") is None else arguments["input_ids"]
    if not isinstance(tokens, Tensor) or tokens.dim() < 2 or tokens.numel() == 0:
        return None
    masks, shape = [x for x in (mask, encoder_mask) if x is not None], tokens.shape[:2]
    if not masks or (shape[1] == 1 and mask is not None):  # A step of generation has only real tokens.
        return None
    if not all(isinstance(x, Tensor) and x.dim() == 2 and len(x) == shape[0] for x in masks):
        raise MaskIsNotPlainError("its mask is not a plain one of padding, [batch, length]")
    if is_transformed() or torch.jit.is_tracing() or any(type(x) is not Tensor or x.is_meta for x in masks):  # type: ignore[attr-defined]
        raise UnsupportedError("it is being traced")
    if all(map(is_all_real, masks)):
        return None
    if mask is not None and mask.shape != shape:
        if mask[:, -shape[1] :].all():
            return None
        raise UnsupportedError("it continues from a cache")
    cache = _given_cache(arguments)[1]
    if cache is not None and is_joinable(cache) and any(x.get_seq_length() for x in parts_of(cache)):
        return None  # A decoder's later step, which already has the keys of its encoder's tokens.
    return torch.ones(shape, dtype=torch.bool, device="cpu") if mask is None else mask.cpu() != 0


def _longest_with_fixed_frequencies(config: Any) -> int | None:
    """Some rotary embeddings change for all tokens once the batch's last position is past a limit."""
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    limits = [getattr(config, "max_trained_positions", None)]
    for settings in [x for x in (rope, *rope.values()) if isinstance(x, dict)]:
        if any(word in str(settings.get("rope_type", settings.get("type"))) for word in ("dynamic", "longrope")):
            limits += [settings.get("original_max_position_embeddings"), config.max_position_embeddings]
            limits += [getattr(config, "original_max_position_embeddings", None)]
    return min(filter(None, limits), default=None)


def _check_padding_is_unread(run: Run, real: Tensor) -> None:
    model, arguments = run.model, run.arguments
    is_decoder = arguments.get("encoder_hidden_states") is not None
    # An encoder-decoder's labels are its decoder's.
    for caller in (x for x in run.outwards() if is_decoder or not x.model.config.is_encoder_decoder):
        if reason := padding_in_loss(caller.model, caller.arguments, caller.findings.label_shifts, real):
            raise UnsupportedError(reason)
    if not is_decoder and run.root.findings.has_decoder and not real.any(1).all():
        raise UnsupportedError("a row has no real token, so the decoder reads its padding")
    is_tower = arguments.get("input_ids") is not None  # Otherwise the images are among its embeddings.
    if is_tower and any(x.arguments.get("pixel_values") is not None for x in run.outwards()[1:]):
        raise UnsupportedError("it was not checked with images, and its head may then read the padding")
    flags = {x for x in (*arguments, *vars(model.config)) if x.startswith("output_")}
    for flag in sorted(flags - {"output_hidden_states", "output_attentions", "output_past"}):
        if arguments.get(flag, getattr(model.config, flag, None)) is True:
            raise UnsupportedError(f"it returns {flag.removeprefix('output_')}")


def _can_be_packed(run: Run, tokens: Tokens) -> bool:
    model, findings = run.model, run.root.findings
    if not findings.packs or _compat.implementation(model.config.get_text_config()) != _compat.NAME:
        return False
    is_given_more = any(run.arguments.get(x) is not None for x in ("encoder_hidden_states", "cu_seq_lens_q"))
    if is_given_more or _given_cache(run.arguments)[1] is not None or not tokens.real.any() or lists_by_row(model):
        return False
    # A padding token that a head reads may average its whole row, which only groups compute.
    if not torch.equal(*tokens) and any(AVERAGES in vars(x) for x in model.modules()):
        return False
    fills_cache = findings.makes_cache and _is_on(run, "use_cache")
    return not fills_cache or _compat.is_checkpointed(model)  # That turns the cache off.


def _has_users_hook(module: nn.Module) -> bool:
    kinds = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return any(is_users(getattr(hook, "func", hook)) for kind in kinds for hook in list(kind.values()))


def _reason_for_one_call(run: Run) -> str | None:
    """Why the batch must stay whole, though nothing reads its padding."""
    model = run.model
    layers = {id(x) for stack in model.modules() if isinstance(stack, nn.ModuleList) for x in stack}
    parts = {id(x) for layer in model.modules() if id(layer) in layers for x in layer.modules()} - layers
    for name, module in model.named_modules():
        if module is not model and id(module) not in parts and _has_users_hook(module):
            return f"a hook on {name} expects the whole batch"
    if torch.is_grad_enabled() and not model.training and _is_on(run.root, "output_hidden_states"):
        return "its hidden states may need gradients; use torch.no_grad() if they do not"
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        kinds = {kind.__module__ for x in model.modules() for kind in type(x).__mro__}
        if any(x.startswith("torch.distributed.fsdp") for x in kinds):
            return "its weights are sharded, so every process must make as many calls"
        if torch.is_grad_enabled() and _compat.is_checkpointed_reentrantly(model):
            return "DistributedDataParallel lets a reentrant checkpoint run only once; pass use_reentrant=False"
    return None


def _plan(run: Run, tokens: Tokens) -> list[Group]:
    # A padding token that a head reads may depend on its whole row: if it sees no key, eager averages them all.
    needed = tokens.kept | (tokens.kept & ~tokens.real).any(1, keepdim=True)
    if run.root.findings.reads_neighbours:
        needed[:, 1:] |= tokens.kept[:, :-1]
        needed[:, :-1] |= tokens.kept[:, 1:]
    starts = first_columns(needed, run.root.findings.left_cut, run.arguments, run.model.config)
    encoder_lengths = torch.zeros_like(starts)
    if (encoded := run.arguments.get("encoder_attention_mask")) is not None:
        encoder_lengths = ends_of(encoded.cpu() != 0)
        encoder_lengths[encoder_lengths == 0] = encoded.shape[1]
    cost = run.root.call_cost
    return plan_groups(needed, starts, encoder_lengths, call_cost(run.model) if cost is None else cost)


def _groups(run: Run, tokens: Tokens, declared: Mapping[str, Any]) -> list[Group]:
    """Empty if the batch stays whole."""
    cache, positions = _given_cache(run.arguments)[1], run.arguments.get("position_ids")
    fills_cache = cache is not None or ("use_cache" in declared and _is_on(run, "use_cache"))
    if fills_cache and not (run.root.findings.joins_caches and (cache is None or is_joinable(cache))):
        raise UnsupportedError("it fills a cache that cannot be split by rows; pass use_cache=False if you need none")
    longest = _longest_with_fixed_frequencies(run.model.config)
    if longest and longest < (tokens.real.shape[1] if positions is None else int(positions.max()) + 1):
        raise UnsupportedError(f"past {longest} positions, its rotary frequencies depend on the padded length")
    if hooks.is_observed() or _is_on(run, "output_attentions"):  # Maps keep the tokens' usual places.
        return []
    groups = _plan(run, tokens)
    if groups[0].columns.shape == tokens.kept.shape:
        return []
    if reason := _reason_for_one_call(run):
        run.root.decline(reason)
        return []
    return groups


def _in_groups(run: Run, groups: list[Group], kept: Tensor, forward: Callable[..., Any], declared: Any) -> Any:
    arguments, (cache_name, cache) = dict(run.arguments), _given_cache(run.arguments)
    takes_columns = run.root.findings.left_cut == "columns" and "position_ids" in declared
    if takes_columns and arguments.get("position_ids") is None and any(x.columns[:, 0].any() for x in groups):
        arguments["position_ids"] = torch.arange(kept.shape[1], device=arguments["attention_mask"].device)
    lists, outputs = lists_by_row(run.model), []
    caches = [{} if cache is None else {cache_name: empty_cache_like(cache)} for _ in groups]
    for group, own_cache in zip(groups, caches, strict=True):
        own = {name: cut_argument(name, x, group, kept.shape, declared) for name, x in arguments.items()}
        with only_rows_of(group, kept.shape, lists):
            outputs.append(forward(own | own_cache))
    encoded = arguments.get("encoder_hidden_states")
    joiner = Joiner(groups, kept, 0 if encoded is None else encoded.shape[1], run.model.config)
    if cache is not None:
        joiner.joined[id(caches[0][cache_name])] = cache
    output = joiner.join(outputs)
    if cache is not None:  # Last, so that the call can still start again on the whole batch.
        joiner.fill(cache, [x[cache_name] for x in caches])
    run.note_zeroed(list(joiner.joined.values()))
    return output


def _tokens(run: Run) -> Tokens | None:
    if not run.root.may_split or (real := _real_tokens(run.arguments)) is None:
        return None
    _check_padding_is_unread(run, real)
    root = run.root
    # Where `generate` cannot ask for the last position alone, a cache is the sign that it reads that.
    may_generate = _given_cache(run.arguments)[1] is not None and root.model.can_generate()
    if may_generate and "logits_to_keep" not in inspect.signature(root.model.forward).parameters:
        root.findings = root.findings._replace(ends=(*root.findings.ends, -1))
    return run.tokens_of(real)


def run_backbone(run: Run, forward: Callable[[Mapping[str, Any]], Any], declared: Mapping[str, Any]) -> Any:
    """`forward` takes the arguments by name, and `declared` are its parameters."""
    output = None
    try:
        tokens = _tokens(run)
        if tokens and _can_be_packed(run, tokens):
            output, was_packed = run_packed(run, tokens, forward)
            tokens = tokens if was_packed else None
        elif tokens and (groups := _groups(run, tokens, declared)):
            output = _in_groups(run, groups, tokens.kept, forward, declared)
    except UnsupportedError as error:
        run.root.decline(str(error))
        tokens = None
    for caller in run.outwards():
        caller.texts.append(tokens)
    return forward(run.arguments) if output is None else output

"""Every private name and every patch of transformers that Headwise uses, and what it assumes of each.

A missing name is never an error here. It fails the check of the assumption that needs it, and callers ask that first.
"""

import contextlib
import dis
import functools
import inspect
import itertools
import math
import operator
import pickle
import tempfile
from collections.abc import Callable, Collection, Iterator
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from .._engine.hosts import Assumption, constant_when_compiled, find, too_old_reason
from .._engine.options import Options
from ._lazy_tensor import LazyTensor

NAME = "headwise"
#: What older releases pass to attention has not been checked, so no assumption holds for them.
TOO_OLD = too_old_reason("transformers", transformers.__version__) or too_old_reason("torch", torch.__version__)
_RUNS_EAGER = "models run their eager attention"


def _assume(name: str, purpose: str, otherwise: str, host: str = "transformers") -> Callable[[Any], Assumption]:
    return functools.partial(Assumption, host, name, purpose, otherwise, mismatch=TOO_OLD)


def _parameters(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


#: The ids of the patches that transformers has called. That shows that it still uses those methods.
_called: set[int] = set()


def _were_called(*patches: "Patch") -> bool:
    return _called.issuperset(map(id, patches))


class Patch:
    """A method for which transformers has no hook. As a decorator, it wraps that method if it exists.

    The decorated function gets the host's method and then its arguments. It must do as before for other models.
    """

    def __init__(self, owner: str, name: str) -> None:
        self.owner, self.name = find(f"transformers{owner}"), name

    def __call__(self, replacement: Callable[..., Any]) -> Callable[..., Any]:
        member, key = getattr(self.owner, self.name, None), id(self)  # A compiler cannot trace a closure over `self`.
        original: Any = member.fset if isinstance(member, property) else getattr(member, "__func__", member)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                _called.add(key)
            return replacement(original, *args, **kwargs)

        if original is not None:
            method = classmethod(patched) if inspect.ismethod(member) else patched
            setattr(self.owner, self.name, member.setter(patched) if isinstance(member, property) else method)
        return replacement


# Loading. transformers accepts any registered name for any model, so Headwise must look at each as it is built.

CHOOSE_ATTENTION = Patch(":PreTrainedModel", "get_correct_attn_implementation")
POST_INIT = Patch(":PreTrainedModel", "post_init")
SWITCH_ATTENTION = Patch(":PreTrainedModel", "set_attn_implementation")
SET_IMPLEMENTATION = Patch(":PreTrainedConfig", "_attn_implementation")
CONFIG_STATE = Patch(":PreTrainedConfig", "__getstate__")
_STORED_NAME = "_attn_implementation_internal"


def implementation(config: Any) -> str | None:
    return getattr(config, "_attn_implementation", None)


def set_implementation(config: Any, name: str) -> None:
    """Unlike `set_attn_implementation`, it needs no source file of the model's class."""
    config._attn_implementation = name


def has_sdpa(model: Any) -> bool:
    """Otherwise its default is eager."""
    return bool(getattr(model, "_supports_sdpa", False))


def with_stored_name(state: Any, name: str) -> Any:
    """The pickled state of a config, with `name` in place of ours."""
    return state | {_STORED_NAME: name} if state and state.get(_STORED_NAME) == NAME else state


@_assume("how it builds and switches a model", "finds the models that Headwise cannot serve", _RUNS_EAGER)
def LOADING() -> bool:
    model = transformers.PreTrainedModel(transformers.PreTrainedConfig(attn_implementation="eager"))
    model.post_init()
    model.set_attn_implementation("eager")
    patches = CHOOSE_ATTENTION, POST_INIT, SWITCH_ATTENTION, SET_IMPLEMENTATION
    return implementation(model.config) == "eager" and _were_called(*patches)


@_assume("how it pickles a config", "lets a pickled model import Headwise", "import Headwise before you unpickle one")
def PICKLING() -> bool:
    return b"headwise.transformers" in pickle.dumps(transformers.PreTrainedConfig(attn_implementation=NAME))


# The outputs that a call collects from its layers.

_collector = find("transformers.utils.output_capturing:_active_collector")
#: Marks a model whose layers have the hooks that collect.
COLLECTING_MARK = "_output_capturing_hooks_installed"


def recorded_outputs() -> Collection[str]:
    """What transformers is collecting from the layers in this call, such as "attentions"."""
    if torch.compiler.is_compiling() and not getattr(_collector, "compiling", False):
        return ()
    return _collector.get() or ()


@_assume("how it collects outputs", "tells when a call asks for attention maps", _RUNS_EAGER)
def COLLECTING() -> bool:
    seen: list[str] = []

    class Probe(transformers.PreTrainedModel):  # type: ignore[misc]
        _can_record_outputs = {"attentions": nn.Identity}  # noqa: RUF012

        @find("transformers.utils.output_capturing:capture_outputs")  # type: ignore[untyped-decorator]
        def forward(self, **_: Any) -> Any:
            seen.extend(recorded_outputs())
            return {}

    Probe(transformers.PreTrainedConfig(attn_implementation="eager"))(output_attentions=True)
    return seen == ["attentions"]


# Masks. transformers composes a mask from small functions, which are known by their code and their closures.

masking_utils = find("transformers.masking_utils")
#: The factories, with arguments that make each return a sample of its inner function.
_FACTORIES = {
    "and_masks": (),
    "sliding_window_overlay": (0,),
    "sliding_window_bidirectional_overlay": (0,),
    "packed_sequence_mask_function": (None,),
    "remap_positions_for_packed_sequence": (None, None),
}
#: By its code, the name of a function or of its factory. `MASKS` fills it.
_mask_kinds: dict[Any, str] = {}


def _conjuncts(function: Callable[..., Any], remapped: bool = False) -> Iterator[tuple[str | None, dict[str, Any]]]:
    """The kinds and closures of the functions whose AND is `function`. The kind is None for an unknown one."""
    kind = _mask_kinds.get(getattr(function, "__code__", None))
    if kind is None or (remapped and kind == "packed_sequence_mask_function"):
        yield None, {}
        return
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = {name: cell.cell_contents for name, cell in cells}
    if kind == "and_masks":
        for part in closure["mask_functions"]:
            yield from _conjuncts(part, remapped)
        return
    yield kind, closure
    if kind == "remap_positions_for_packed_sequence":
        yield from _conjuncts(closure["mask_function"], True)


def recognise(function: Callable[..., Any]) -> Options | None:
    """The options that mean the same as a mask function, or None if there are none."""
    causal, lefts, rights, segments, positions = False, [], [], None, []
    for kind, closure in _conjuncts(function):
        if kind == "causal_mask_function":
            causal = True
        elif kind == "sliding_window_overlay":
            lefts.append(closure["sliding_window"] - 1)
        elif kind == "sliding_window_bidirectional_overlay":
            lefts.append(closure["sliding_window"])
            rights.append(closure["sliding_window"])
        elif kind == "packed_sequence_mask_function" and segments is None:
            segments = closure["packed_sequence_mask"]
        elif kind == "remap_positions_for_packed_sequence":
            positions.append(closure["position_ids"])
        elif kind != "bidirectional_mask_function":
            return None
    if segments is None:
        is_exact = not positions
    else:  # Positions that count up by one within each segment leave every distance in it as it was.
        steps = segments.diff()
        is_exact = bool((steps >= 0).all()) and all(((ids.diff() == 1) | (steps != 0)).all() for ids in positions)
    options = Options(causal=causal, left=min(lefts, default=None), right=min(rights, default=None), segments=segments)
    return options if is_exact and (options.left or 0) >= 0 else None


def padding_of(attention_mask: Tensor, kv_length: int, kv_offset: int) -> Tensor:
    """`[batch, 1, 1, keys]` booleans. They are a copy, since the caller may refill theirs before the backward pass."""
    padding: Tensor = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    return padding[:, None, None, kv_offset : kv_offset + kv_length].to(torch.bool, copy=True)


#: The first query, the queries, the first key and the keys of each piece of a mask that is tried.
_NEAR, _ON_A_CACHE, _LONG_ROWS = (0, 8, 0, 8), (4, 8, 1, 8), (6000, 2, 0, 12000)
_FAR = [(q, 8, k, 8) for q, k in itertools.product((0, 2**22 - 4), repeat=2) if q or k]


def _matches_eager(function: Callable[..., Any], q_offset: int, queries: int, kv_offset: int, keys: int) -> bool:
    """Whether the options for `function` give that piece of transformers' own mask, with padding."""
    if (options := recognise(function)) is None:
        return False
    real = torch.ones(1, kv_offset + keys, dtype=torch.bool)
    real[0, [kv_offset, kv_offset + 2, -1]] = False
    query, key = torch.arange(queries)[:, None] + q_offset, torch.arange(keys) + kv_offset
    right = 0 if options.causal else math.inf if options.right is None else options.right
    left = math.inf if options.left is None else options.left
    visible = padding_of(real, keys, kv_offset) & (key - query <= right) & (query - key <= left)
    if options.segments is not None:
        visible &= options.segments[0, query] == options.segments[0, key]
    sizes = {"batch_size": 1, "q_length": queries, "kv_length": keys, "q_offset": q_offset, "kv_offset": kv_offset}
    build = functools.partial(masking_utils.eager_mask, **sizes, mask_function=function, attention_mask=real)
    lazy = LazyTensor(options, build, (1, 1, queries, keys), torch.float32, real.device)
    return torch.equal(lazy + 0, torch.where(visible, 0, torch.finfo(torch.float32).min))


@_assume("the form of eager's mask", "shows which keys a dense mask hides", _RUNS_EAGER)
def DENSE_MASKS() -> bool:
    mask = masking_utils.eager_mask(batch_size=1, q_length=2, kv_length=2, allow_is_causal_skip=False)
    return torch.equal(mask, torch.full((1, 1, 2, 2), torch.finfo(torch.float32).min, dtype=torch.float32).triu(1))


@_assume("its mask functions", "passes their patterns on without a dense mask", "attention gets eager's dense mask")
def MASKS() -> bool:
    host = masking_utils
    samples = {name: getattr(host, name) for name in ("causal_mask_function", "bidirectional_mask_function")}
    plain = [*samples.values(), *map(host.sliding_window_causal_mask_function, (3, 5000))]
    plain += map(host.sliding_window_bidirectional_mask_function, (2, 5000))
    samples |= {name: getattr(host, name)(*sample) for name, sample in _FACTORIES.items() if hasattr(host, name)}
    _mask_kinds.update({function.__code__: name for name, function in samples.items()})
    texts = torch.tensor([[0] * 3 + [1] * 11000 + [2] * 997])
    positions = torch.cat([torch.arange(count) for count in (3, 11000, 997)])[None]
    remap = getattr(host, "remap_positions_for_packed_sequence", lambda function, _: function)
    packed = [host.and_masks(remap(x, positions), host.packed_sequence_mask_function(texts)) for x in plain]
    trials = [*itertools.product(plain + packed, (_NEAR, _LONG_ROWS)), *itertools.product(plain, (_ON_A_CACHE, *_FAR))]
    return all(_matches_eager(function, *piece) for function, piece in trials)


# Whether a model has changed our mask in place. These names are PyTorch's.

_comptime = find("torch._dynamo.comptime:comptime")
_answers: list[bool] = []


def _was_never_written(x: Tensor) -> bool:
    return not x.is_inference() and x._version == 0


def _look_at_mask(context: Any) -> None:
    try:
        mask = context.get_local("mask")
        node, fake = mask.as_proxy().node, mask.as_fake()
        # PyTorch 2.10 records `x[index] = number` without running it on the stand-in.
        assigned = (x.args[0] for x in node.graph.find_nodes(op="call_function", target=operator.setitem))
        is_assigned = any(find("torch._C:_is_alias_of")(x.meta["example_value"], fake) for x in assigned)
        _answers.append(node.op != "placeholder" and _was_never_written(fake) and not is_assigned)
    except (AttributeError, KeyError, TypeError):  # The compiler has changed, so the dense mask counts.
        _answers.append(False)


@constant_when_compiled
def _take_answer() -> bool:
    return _answers.pop()


def is_unchanged(mask: Tensor) -> bool:
    """To traced code a tensor's version is an unknown number, so the compiler is asked to look at its own stand-in."""
    if not VERSIONS.holds():
        return False
    if not torch.compiler.is_dynamo_compiling():
        return _was_never_written(mask)
    _comptime(_look_at_mask)
    return _take_answer()


@_assume("its tensors' versions", "shows that a model left a traced mask alone", "that mask is dense", "torch")
def VERSIONS() -> bool:
    return _was_never_written(x := torch.zeros(2)) and not _was_never_written(x.add_(1)) and callable(_comptime)


# The real layer behind a traced one. A function that the compiler runs for a constant takes only constants.

_traced_modules: list[nn.Module] = []


def _look_at_module(context: Any) -> None:
    with contextlib.suppress(AttributeError, KeyError, TypeError):  # The compiler has changed, so there is no trial.
        _traced_modules.append(context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker().value)


def note_traced_module(module: nn.Module) -> None:
    if _comptime is not None:
        _comptime(_look_at_module)


def take_traced_module() -> nn.Module | None:
    return _traced_modules.pop() if _traced_modules else None


# Caches. `generate` must return transformers' own classes, so their methods are patched to use spare capacity.

GENERATE = Patch(":GenerationMixin", "generate")
PREPARE_CACHE = Patch(":GenerationMixin", "_prepare_cache_for_generation")
UPDATE_LAYER = Patch(".cache_utils:DynamicLayer", "update")
UPDATE_SLIDING_LAYER = Patch(".cache_utils:DynamicSlidingWindowLayer", "update")
REORDER_LAYER = Patch(".cache_utils:CacheLayerMixin", "reorder_cache")
JOIN_CACHES = Patch(":EncoderDecoderCache", "__init__")


@_assume("its dynamic cache layers", "appends to them in place", "caches stay transformers' own, and are not quantized")
def CACHE_LAYERS() -> bool:
    """They must do what `Growth` does, keep no other state, and ignore their further arguments."""
    # Many tokens, and large numbers of many digits, show a layer that evicts, clamps or rounds.
    x = 1e5 * torch.arange(2.0 * (length := 70000), dtype=torch.float32).sin().view(2, 1, length, 1)
    full, sliding, recording = UPDATE_LAYER.owner(), UPDATE_SLIDING_LAYER.owner(3), UPDATE_SLIDING_LAYER.owner(3)
    recording.record_past = True
    for layer, returned, kept in ((full, length, length), (sliding, 4, 2), (recording, 4, length)):
        layer.update(x[:, :, :-2], -x[:, :, :-2])
        before = dict(vars(layer))
        found = [*layer.update(x[:, :, -2:], -x[:, :, -2:])]
        layer.reorder_cache(torch.tensor([1, 0]))
        found += [layer.keys.flip(0), layer.values.flip(0)]
        expected = [sign * x[:, :, -count:] for count in (returned, kept) for sign in (1, -1)]
        changed = {name for name, value in vars(layer).items() if value is not before.get(name)}
        if (
            not all(map(torch.equal, found, expected))
            or changed != {"keys", "values", *(["cumulative_length"] if layer.is_sliding else [])}
            or layer.get_seq_length() != length
            or _parameters(layer.update) != ["key_states", "value_states", "args", "kwargs"]
            or any("args" in step.argrepr for step in dis.get_instructions(inspect.unwrap(layer.update)))
        ):
            return False
    return _were_called(UPDATE_LAYER, UPDATE_SLIDING_LAYER, REORDER_LAYER)


@_assume("how generate makes its cache", "gives that cache spare capacity", "it is copied for each token")
def GENERATION() -> bool:
    prepare, generate = (inspect.unwrap(getattr(x.owner, x.name)) for x in (PREPARE_CACHE, GENERATE))
    is_called = PREPARE_CACHE.name in generate.__code__.co_names
    return is_called and _parameters(prepare)[1:3] == ["generation_config", "model_kwargs"]


def count_views(x: Tensor) -> int:
    """How many tensors share the memory of `x`, itself included. Ask `USE_COUNT` first."""
    return int(torch._C._storage_Use_Count(x.untyped_storage()._cdata)) - 1


@_assume("its count of a storage's users", "reuses a cropped cache's memory", "a crop leads to a copy", "torch")
def USE_COUNT() -> bool:
    memory = torch.zeros(4)
    views = [memory[:1], memory[1:].detach()]
    shared = count_views(memory)
    views.clear()
    return (shared, count_views(memory)) == (3, 1)


# Continuous batching. It takes only a few names of attention, and gathers every request's keys at each step.

CHOOSE_FOR_BATCHING = Patch(".generation.continuous_batching:ContinuousBatchingManager", "switch_to_cb_friendly_attn")
UPDATE_PAGES = Patch(".generation.continuous_batching:PagedAttentionCache", "update")
FullAllocator = find("transformers.generation.continuous_batching.cache_allocators:FullAttentionCacheAllocator")


def takes_bounds(model: Any) -> bool:
    """Models that can take flash attention hand the requests' bounds on to their attention."""
    return bool(getattr(model, "_supports_flash_attn", False))


def lend_to_host(manager: Any, model: Any, choose: Callable[[], None]) -> None:
    """Lets the manager `choose` among transformers' own attention, and put ours back when it stops."""
    model.set_attn_implementation("sdpa" if has_sdpa(model) else "eager")
    choose()
    manager._original_attn_impl = NAME


@_assume("its paged cache", "lets continuous batching read pages in place", "that runs on transformers' attention")
def PAGES() -> bool:
    """It must hand the step's indices to the layer's allocator, and do nothing more."""
    seen: list[Any] = []

    def update(*given: Any) -> Any:
        seen.extend([x.flatten().tolist() if isinstance(x, Tensor) else x for x in given])
        return given[:2]

    cache, x = object.__new__(UPDATE_PAGES.owner), torch.arange(4.0).view(1, 2, 2, 1)
    cache.config, cache.layer_to_allocator = None, {0: SimpleNamespace(index=0, layer_type="full", update=update)}
    step = {"read_index": ["read"], "write_index": ["write"], "cu_seq_lens_k": {"full": x}, "max_length_k": {"full": 0}}
    keys, _ = cache.update(x, x + 4, 0, step)
    is_same = seen == [[0, 2, 1, 3], [4, 6, 5, 7], 0, "read", "write"] and torch.equal(keys, x)
    is_same &= _parameters(cache.update) == ["key_states", "value_states", "layer_idx", "kwargs"]
    return is_same and _were_called(UPDATE_PAGES) and callable(FullAllocator.get_cache_for_block_table)


# Pruned models. Their layers have fewer heads than their config says, and their files have all of them.

FROM_PRETRAINED = Patch(":PreTrainedModel", "from_pretrained")
SAVE_PRETRAINED = Patch(":PreTrainedModel", "save_pretrained")
STATIC_CACHE_SHAPE = Patch(":GenerationMixin", "_get_static_cache_init_shape")
MAKE_PAGES = Patch(".generation.continuous_batching:PagedAttentionCache", "__init__")
#: Its argument with the shapes of each layer's keys and values. Older releases go by the config.
PAGE_SHAPES = "cached_tensor_meta"
#: The settings of attention layers that are proportional to their heads. Each model is tried before it is cut.
SIZES_BY_HEADS = {"num_heads", "n_heads", "num_attention_heads", "num_key_value_heads", "all_head_size", "split_size"}


_STAY = "pruned heads are not removed"


def _small_config() -> Any:
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 8, "vocab_size": 2}
    return transformers.PreTrainedConfig(**sizes, attn_implementation="eager")


@_assume("how it saves and loads a model", "cuts a pruned model's heads out, and saves its full shapes", _STAY)
def SAVING() -> bool:
    """It must write the tensors that it is given, whatever the shapes of the model's own."""

    class Probe(transformers.PreTrainedModel):  # type: ignore[misc]
        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.weight = nn.Parameter(torch.zeros(3))
            self.post_init()

        def should_save_on_this_rank(self, *_: Any) -> bool:
            return True  # Every rank must reach the same verdict.

    cut, full = Probe(_small_config()), torch.arange(3.0)
    read = find("safetensors.torch:load_file")
    cut.weight = nn.Parameter(torch.ones(2))
    hook = transformers.logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            cut.save_pretrained(folder, state_dict={"weight": full.clone()})
            loaded, _ = Probe.from_pretrained(folder, config=_small_config(), output_loading_info=True)
            # Under FSDP, only the first rank loads the values.
            is_same = loaded.weight.shape == full.shape and torch.equal(
                read(f"{folder}/model.safetensors")["weight"], full
            )
    finally:
        transformers.logging.set_tqdm_hook(hook)
    return is_same and _were_called(SAVE_PRETRAINED, FROM_PRETRAINED)


@_assume("how generate makes a static cache", "lets the layers of a pruned model differ in their heads", _STAY)
def STATIC_CACHE() -> bool:
    """Where the model states no shape, a layer must take that of its first keys."""

    class Probe(transformers.PreTrainedModel, transformers.GenerationMixin):  # type: ignore[misc]
        def _get_static_cache_init_shape(self) -> None:
            asked.append(self)

    asked: list[Any] = []
    model, x = Probe(_small_config()), torch.arange(8.0).view(1, 1, 2, 4)
    keys, _ = model._prepare_static_cache("static", 1, 2, prefill_chunk_size=2, model_kwargs={}).update(x, x, 0)
    return bool(asked) and torch.equal(keys, x)


@_assume("how it sizes its pages", "gives a pruned model's pages all heads", "continuous batching may refuse one")
def PAGE_SIZES() -> bool:
    """Pages must have the heads that `PAGE_SHAPES` states, and give back what is written to them."""
    if PAGE_SHAPES not in (names := _parameters(MAKE_PAGES.owner)):
        # 5.19 goes by the config, and cannot make pages without asking the device for its free memory.
        return "distributed_helper" in names and PAGES.unsupported_reason() is None
    x, slots = torch.arange(16.0).view(1, 2, 2, 4), torch.arange(2)
    arguments = {
        "config": _small_config(),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(num_blocks=2, max_batch_tokens=2),
        "device": x.device,
        "dtype": x.dtype,
        PAGE_SHAPES: {0: [(x.shape, x.dtype, x.device)] * 2},
    }
    cache = MAKE_PAGES.owner(**arguments)
    step = {name: {"full_attention": slots} for name in ("cu_seq_lens_k", "max_length_k")}
    keys, values = cache.update(x, -x, 0, step | {"read_index": [slots], "write_index": [slots]})
    is_same = torch.equal(keys, x) and torch.equal(values, -x) and cache.config is arguments["config"]
    return is_same and _were_called(MAKE_PAGES, UPDATE_PAGES)


# Layers and their checkpoints.

#: The base class of most models' layers. Without it, they are found by their place in a list.
MARKED_LAYER = find("transformers.modeling_layers:GradientCheckpointingLayer") or ()
#: The name of a layer inside PyTorch's wrappers for checkpointing and offloading.
WRAPPED_LAYER = "_checkpoint_wrapped_module"
#: Where transformers' layers and PyTorch's wrapper keep the function that checkpoints.
CHECKPOINT_FUNCTIONS = ("_gradient_checkpointing_func", "checkpoint_fn")


def is_checkpointed(model: nn.Module) -> bool:
    """transformers' own property for this has changed its name."""
    return model.training and any(getattr(x, "gradient_checkpointing", False) for x in model.modules())


def is_checkpointed_reentrantly(model: nn.Module) -> bool:
    """If the keyword cannot be found, it may be."""
    functions = (vars(x).get(CHECKPOINT_FUNCTIONS[0]) for x in model.modules())
    functions = (getattr(x, "checkpoint", x) for x in functions)  # Packing wraps it.
    is_on = is_checkpointed(model)
    return is_on and not any(getattr(x, "keywords", {}).get("use_reentrant") is False for x in functions)

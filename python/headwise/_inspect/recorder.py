"""Numbers the attention calls that run under `capture`, records them, and lets interventions change them."""

import math
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._engine import hooks
from .._engine.options import Options
from .inputs import Inputs
from .interventions import Head, Interventions, changed_run
from .module_hooks import hooked
from .ownership import Ownership, is_called_within_itself
from .records import AttentionRecord, ModelRun, attention_nodes, copy_of
from .repeats import Checkpoint, open_checkpoints, refusal_unless, repeat_depth
from .steps import Steps
from .tokens import token_embeddings


@dataclass
class _Call:
    """One call of attention, as each capture gets it in turn."""

    #: Copies, since a cache changes in place.
    q: NDArray[Any]
    k: NDArray[Any]
    v: Any
    options: Options
    #: The `headwise.MultiHeadAttention` that made it, and whether that has gradients, which need its own output.
    owner: Hashable | None = None
    has_gradients: bool = False
    #: By the captures so far.
    silenced: set[int] = field(default_factory=set)
    #: For maps that a model returned: their name.
    returned_as: str | None = None


@dataclass
class _Pass:
    """How far one thread has come in its run of the model."""

    interventions: Interventions
    #: The PyTorch modules that are running, with their names, and the calls so far in the outermost one.
    stack: list[tuple[Any, str]] = field(default_factory=list)
    occurrences: Counter[Hashable] = field(default_factory=Counter)
    #: Whether it is a step of generation.
    is_step: bool | None = None
    inputs: Inputs = field(default_factory=Inputs)
    #: The run in whose midst a hook called the model again. This one's heads are changed, but it is not recorded.
    interrupted: "_Pass | None" = None


class Recorder:
    """A `hooks.Observer`. `on_finished` gets a layer's number and each sample of a run that a new one replaces."""

    def __init__(
        self,
        interventions: Interventions,
        *,
        keeps_values: bool = False,
        joins_steps: bool = False,
        on_finished: Callable[[int, AttentionRecord], None] | None = None,
    ) -> None:
        #: Those of the thread that ran last.
        self.interventions = interventions
        self._keeps_values, self._joins_steps, self._on_finished = keeps_values, joins_steps, on_finished
        self._outer: Recorder | None = None
        #: None outside the block, where a task that was started inside it still has this recorder in its context.
        self._ownership: Ownership | None = None
        self._numbers: dict[Hashable, int] = {}
        self._calls: dict[int, AttentionRecord] = {}
        self._steps: dict[int, Steps] = {}
        self._native: ModelRun | None = None
        #: The heads silenced in that run, with those of the captures around this one.
        self._native_silences: set[Head] = set()
        #: By thread. `asyncio.to_thread` takes the context, and so the recorder, to other threads.
        self._passes: dict[int, _Pass] = {}
        self._lock = threading.RLock()
        #: The checkpoints that were in their first run as the block began, and how many were in their second.
        self._checkpoints_around: list[Checkpoint] = []
        self._repeat_depth = 0
        #: In a checkpoint's second run, the layers' numbers as they came in the first.
        self._replayed_numbers: Iterator[int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Recorder.__init__(self, state["interventions"])
        vars(self).update(state)

    @property
    def _pass(self) -> _Pass:
        if (thread := threading.get_ident()) not in self._passes:
            self._passes[thread] = _Pass(self.interventions.copy())
        return self._passes[thread]

    def _outwards(self) -> Iterator["Recorder"]:
        """This one and those around it, as far as their blocks are open."""
        recorder: Recorder | None = self
        while recorder is not None:
            if recorder._ownership is not None:
                yield recorder
            recorder = recorder._outer

    def _watchers(self) -> list["Recorder"]:
        """Those whose model is the caller, from the outermost. None sees the repeat of a run that it did not see."""
        depth = repeat_depth()
        present = (x for x in self._outwards() if depth <= x._repeat_depth)
        return [x for x in present if (owned := x._ownership) and owned.has_caller()][::-1]

    def follows(self, module: Any) -> bool:
        """The hooks are called in every thread, and by shallow copies of the model too."""
        return self in _in_force() and self._ownership is not None and self._ownership.has(module)

    def _enter(self, name: str, embeds: bool, module: Any, arguments: tuple[Any, ...]) -> None:
        """A module's forward pre-hook. The outermost module begins a new run."""
        if not self.follows(module):
            return
        run = self._pass
        is_running = any(x is module for x, _ in run.stack)
        if is_running and is_called_within_itself(module):
            run = _Pass(run.interventions.copy(), interrupted=run)
        elif is_running or not run.stack:  # Ctrl-C leaves the stack as it was.
            run = _Pass(run.interventions, interrupted=None if is_running else run.interrupted)
        self._passes[threading.get_ident()] = run
        run.stack.append((module, name))
        if embeds and arguments and not arguments[0].is_floating_point():
            run.inputs.ids = arguments[0].cpu().numpy().copy()

    def _leave(self, module: Any, _arguments: Any, output: Any) -> None:
        """A module's forward hook."""
        if not self.follows(module):
            return
        run = self._pass
        if isinstance(module, sys.modules["torch"].nn.Conv2d) and hasattr(output, "shape"):
            run.inputs.grid = tuple(output.shape[-2:])
        if run.stack and run.stack[-1][0] is module:
            run.stack.pop()
            if not run.stack and run.interrupted is not None:
                self._passes[threading.get_ident()] = run.interrupted

    @contextmanager
    def recording(self, model: Any) -> Iterator[None]:
        table = token_embeddings(model)
        with ExitStack() as undo:
            for name, module in model.named_modules() if hasattr(model, "named_modules") else ():
                embeds = table is not None and dict(module.named_parameters(recurse=False)).get("weight") is table
                undo.enter_context(hooked(module, partial(self._enter, name, embeds), self._leave))
            with self._observing(Ownership(model)):
                yield

    @contextmanager
    def _observing(self, ownership: Ownership) -> Iterator[None]:
        self._outer, self._ownership = next(_in_force(), None), ownership
        self._checkpoints_around, self._repeat_depth = open_checkpoints(), repeat_depth()
        hooks.observers.append(self)
        hooks.observer.set(self)
        try:
            yield
        finally:
            self._ownership, self._checkpoints_around = None, []
            self._passes.clear()
            hooks.observers.remove(self)
            # Blocks in generators need not end in the order that they began.
            hooks.observer.set(next(_in_force(), None))

    def _prepare_repeats(self, number: int, is_changed: bool) -> None:
        """Makes each checkpoint around this call change the same heads in its second run, whenever that comes."""
        for state, attribute in open_checkpoints(is_changed):
            if self._ownership is None or any(state is x.state for x in self._checkpoints_around):
                continue
            if attribute is not None:
                if not isinstance(repeat := getattr(state, attribute), _Repeat):
                    setattr(state, attribute, repeat := _Repeat(repeat))
                repeat.note(self, self._ownership, number)
            elif is_changed and state.next_functions:
                state.register_prehook(refusal_unless(lambda: self in _in_force()))

    def watches_caller(self) -> bool:
        return bool(self._watchers())

    def changes_heads(self, by_replacing: bool = False) -> bool:
        return any(x.interventions.sources or (not by_replacing and x.interventions.silences) for x in self._watchers())

    def layer_count(self) -> int:
        return len(self._calls) if self._native is None else len(attention_nodes(self._native.model))

    def layers(self, sample: int, numbers: list[int] | None = None) -> list[AttentionRecord]:
        native = None if self._native is None else self._native.layers(sample)
        return [
            self._sample(number, sample)
            if native is None
            else replace(native[number], silenced=sorted(h for n, h in self._native_silences if n == number))
            for number in (range(self.layer_count()) if numbers is None else numbers)
        ]

    def _sample(self, number: int, sample: int) -> AttentionRecord:
        return self._steps[number].joined(sample) if number in self._steps else self._calls[number].sample(sample)

    def every_sample(self, numbers: list[int] | None = None) -> Iterator[tuple[int, AttentionRecord]]:
        """With its layer's number."""
        if self._native is not None:
            for sample in range(self._native.sample_count):
                yield from enumerate(self._native.layers(sample))
            return
        for number in self._calls if numbers is None else numbers:
            for sample in range(math.prod(self._calls[number].batch)):
                yield number, self._sample(number, sample)

    def outputs(self, number: int, sample: int | None) -> tuple[NDArray[Any], int]:
        """Those of a sample or of the batch, and the length of the prompt. A single sample stands for every one."""
        if number >= self.layer_count():
            raise ValueError(f"the other run has {self.layer_count()} layers, and no layer {number}")
        if not self._keeps_values:
            raise ValueError("the other run kept no outputs; capture it with values=True")
        if self._native is not None:
            index = 0 if sample is None or self._native.sample_count == 1 else sample
            output: Any = self._native.layers(index)[number].output
            return output, output.shape[-2]
        call = self._calls[number]
        if call.has_only_maps:
            raise ValueError(f"the other run has only the maps of layer {number}, and no outputs")
        if number not in self._steps:
            return np.asarray(call.output), call.queries
        output = np.stack([np.asarray(record.output) for _, record in self.every_sample([number])])
        return output.reshape(*call.batch, *output.shape[1:]), call.queries

    def _finish(self, numbers: list[int] | None) -> None:
        """Gives `on_finished` the samples of these layers, or of all, before a new run replaces them."""
        if self._on_finished is not None:
            for number, record in self.every_sample(numbers):
                self._on_finished(number, record)

    def _place(self, run: _Pass, owner: Hashable | None) -> tuple[int, str]:
        """A layer is a module, or the nth call of one that is used twice."""
        if self._replayed_numbers is not None and (number := next(self._replayed_numbers, None)) is not None:
            return number, f"call {number}"
        place = run.stack[-1][1] if run.stack else None
        run.occurrences[place] += 1
        key = owner if place is None and owner is not None else (place, run.occurrences[place])
        number = self._numbers.setdefault(key, len(self._numbers))
        repeat = f" ({run.occurrences[place]})" if run.occurrences[place] > 1 else ""
        return number, place + repeat if place else f"call {number}"

    def calls_so_far(self) -> int:
        """In this thread's run."""
        return self._pass.occurrences.total()

    def record_maps(self, name: str, options: Options) -> None:
        """For maps that a model returned. They are the bias of `options`."""
        *heads, queries, keys = options.bias.shape
        q, k = (np.zeros((*heads, length, 1), options.bias.dtype) for length in (queries, keys))
        if self in self._watchers():
            _observed([self], _Call(q, k, None, options, returned_as=name), None)

    def _observe(self, call: _Call, output: Any) -> Any:
        """Records one call, and returns its output with the heads changed."""
        run = self._pass
        number, name = self._place(run, call.owner)
        record = AttentionRecord.of_call(call.returned_as or name, call.q, call.k, call.options)
        record.has_only_maps, earlier = call.returned_as is not None, self._calls.get(number)
        silenced = run.interventions.silenced(number, record.heads)
        is_changed = bool(silenced) or run.interventions.replaces(number)
        if call.has_gradients and is_changed:
            raise ValueError(
                "headwise.MultiHeadAttention has no gradients with heads silenced or replaced; use torch.no_grad()"
            )
        self._prepare_repeats(number, is_changed)
        # A run's first call decides, since cross-attention looks the same in a step and for one new token.
        if run.is_step is None or not run.stack:
            run.is_step = record.queries == 1 and bool(record.real_keys().sum(-1).max(initial=0) > 1)
        is_step = run.is_step and earlier is not None and (record.queries, record.batch) == (1, earlier.batch)
        run.inputs.describe(record, self._calls.get(0))
        if not is_step:
            run.interventions.begin(number)
        output = self._changed(number, record, output)
        call.silenced.update(silenced)
        if run.interrupted is not None:
            return output
        self.interventions, record.silenced = run.interventions, sorted(call.silenced)
        if not is_step and earlier is not None:
            self._finish([number])
        if self._keeps_values and not record.has_only_maps:
            record.v, record.output = copy_of(call.v, call.options.value_kind), copy_of(output)
        if is_step and earlier is not None and self._joins_steps:
            self._steps.setdefault(number, Steps(earlier)).add(record)
        elif earlier is None or not is_step or earlier.queries == 1:  # A step does not replace a prompt's map.
            self._calls[number] = record
            self._steps.pop(number, None)
        return output

    def _changed(self, number: int, record: AttentionRecord, output: Any) -> Any:
        """The output with this layer's heads replaced and silenced."""
        interventions = self._pass.interventions
        interventions.add_to_mean(number, record, output)
        output = interventions.replaced(number, record, output)
        if silenced := interventions.silenced(number, record.heads):
            output = output * 1  # Autograd has saved the original.
            (output if output.ndim > 2 else output[None])[..., silenced, :, :] = 0
        return output

    def attend(
        self, attend: Callable[..., Any], q: Any, k: Any, v: Any, options: Options, want_lse: bool
    ) -> tuple[Any, Any]:
        watchers = self._watchers()
        if watchers and options.query_starts is not None:
            raise ValueError("capture cannot record varlen_attention; call attention on the sequence that you want")
        token = hooks.observer.set(None)
        try:
            output, lse = attend(q, k, v, options, want_lse)
        finally:
            hooks.observer.reset(token)
        if watchers:
            output = _observed(watchers, _Call(copy_of(q), copy_of(k, options.key_kind), v, options), output)
        return output, lse

    def layer_hook(self, layer: Hashable, options: Options, has_gradients: bool) -> Callable[..., Any]:
        """For `headwise.MultiHeadAttention`."""

        def on_heads(q: Any, k: Any, v: Any, output: Any, offset: int | None) -> Any:
            call = _Call(q, k, v, options._replace(offset=offset), layer, has_gradients)
            return _observed(self._watchers(), call, output)

        return on_heads

    def record_model(self, model: _core.Model, given: Any) -> _core.Model:
        """For `headwise.Model`."""
        silences: set[Head] = set()
        for recorder in self._watchers():
            silences = silences | recorder.interventions.silences
            with recorder._lock:
                recorder._finish(None)
                recorder._native = changed_run(model, given, recorder.interventions)
                model, recorder._native_silences = recorder._native.model, silences
        return model


class _Repeat:
    """A checkpoint's function, for its second run. Fresh recorders stand in for the captures that saw the first."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        #: By a capture's ownership, from the outermost: what makes its stand-in, and the numbers of the layers.
        self._captures: dict[Ownership, tuple[Callable[[], Recorder], list[int]]] = {}

    def note(self, recorder: Recorder, ownership: Ownership, number: int) -> None:
        stand_in = partial(type(recorder), recorder.interventions.copy())
        self._captures.setdefault(ownership, (stand_in, []))[1].append(number)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as undo:
            undo.callback(hooks.observer.reset, hooks.observer.set(None))
            for ownership, (stand_in, numbers) in self._captures.items():
                recorder = stand_in()
                recorder._replayed_numbers = iter(numbers)
                undo.enter_context(recorder._observing(ownership))
            return self._function(*args, **kwargs)


def _in_force() -> Iterator[Recorder]:
    """Those of this thread or task, from the innermost."""
    innermost = hooks.observer.get()
    return innermost._outwards() if isinstance(innermost, Recorder) else iter(())


def _observed(watchers: list[Recorder], call: _Call, output: Any) -> Any:
    for recorder in watchers:
        with recorder._lock:
            output = recorder._observe(call, output)
    return output

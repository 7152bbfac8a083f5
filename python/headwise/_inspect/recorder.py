"""Numbers the attention calls that run under `capture`, records them, and lets interventions change them."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._engine import hooks
from .._engine.options import Options
from .interventions import Head, Interventions
from .records import AttentionRecord, ModelRun, attention_nodes, copy_of
from .steps import Steps
from .tokens import token_embeddings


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
        self.interventions = interventions
        self._keeps_values, self._joins_steps, self._on_finished = keeps_values, joins_steps, on_finished
        self._outer: Recorder | None = None
        self._numbers: dict[Hashable, int] = {}
        self._calls: dict[int, AttentionRecord] = {}
        self._steps: dict[int, Steps] = {}
        self._native: ModelRun | None = None
        #: With those of the captures around this one: the heads silenced in that run, and in the latest call.
        self._native_silences: set[Head] = set()
        self._latest_silences: list[int] = []
        #: The names of the PyTorch modules that are running, and the calls so far in the outermost one.
        self._stack: list[str] = []
        self._occurrences: Counter[Hashable] = Counter()
        #: Of this run: whether it is a step of generation, its latest token ids, and its latest self-attention.
        self._is_step: bool | None = None
        self._ids: NDArray[Any] | None = None
        self._latest: AttentionRecord | None = None

    def _is_in_force(self) -> bool:
        recorder: Any = hooks.observer.get()
        while recorder not in (None, self):
            recorder = recorder._outer
        return recorder is self

    @contextmanager
    def recording(self, model: Any) -> Iterator[None]:
        def enter(name: str, embeds: bool, _: Any, arguments: tuple[Any, ...]) -> None:
            if self._is_in_force():
                if not self._stack:
                    self._occurrences.clear()
                    self._is_step = self._ids = self._latest = None
                self._stack.append(name)
                if embeds and arguments and not arguments[0].is_floating_point():
                    self._ids = arguments[0].cpu().numpy().copy()

        def leave(*_: Any) -> None:
            if self._is_in_force() and self._stack:
                self._stack.pop()

        outer, table = hooks.observer.get(), token_embeddings(model)
        self._outer = outer if isinstance(outer, Recorder) else None
        with ExitStack() as undo:
            for name, module in model.named_modules() if hasattr(model, "named_modules") else ():
                embeds = table is not None and module._parameters.get("weight") is table
                undo.callback(module.register_forward_pre_hook(partial(enter, name, embeds)).remove)
                undo.callback(module.register_forward_hook(leave, always_call=True).remove)
            hooks.observers.append(self)
            undo.callback(hooks.observers.remove, self)
            undo.callback(hooks.observer.reset, hooks.observer.set(self))
            yield

    def changes_heads(self, by_replacing: bool = False) -> bool:
        own = self.interventions.sources or (not by_replacing and self.interventions.silences)
        return bool(own) or (self._outer is not None and self._outer.changes_heads(by_replacing))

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

    def _silenced(self, number: int, record: AttentionRecord) -> list[int]:
        return self.interventions.silenced(number, record.heads)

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
        """An `interventions.OtherRun`. A single sample stands for every one."""
        if number >= self.layer_count():
            raise ValueError(f"the other run has {self.layer_count()} layers, and no layer {number}")
        if not self._keeps_values:
            raise ValueError("the other run kept no outputs; capture it with values=True")
        if self._native is not None:
            index = 0 if sample is None or self._native.sample_count == 1 else sample
            output: Any = self._native.layers(index)[number].output
            return output, output.shape[-2]
        call = self._calls[number]
        if number not in self._steps:
            return np.asarray(call.output), call.queries
        output = np.stack([np.asarray(record.output) for _, record in self.every_sample([number])])
        return output.reshape(*call.batch, *output.shape[1:]), call.queries

    def _finish(self, numbers: list[int] | None) -> None:
        if self._on_finished is not None:
            for number, record in self.every_sample(numbers):
                self._on_finished(number, record)

    def _place(self, owner: Hashable | None) -> tuple[int, str]:
        """A layer is a module, or the nth call of one that is used twice."""
        place = self._stack[-1] if self._stack else None
        self._occurrences[place] += 1
        key = owner if place is None and owner is not None else (place, self._occurrences[place])
        number = self._numbers.setdefault(key, len(self._numbers))
        return number, place or f"call {number}"

    def _relate(self, record: AttentionRecord) -> None:
        """Fills in what a call does not show: its tokens, and the padding of cross-attention's queries."""
        shape, latest = (*record.batch, record.queries), self._latest
        if self._ids is not None and self._ids.shape == shape:
            record.query_ids = self._ids
        if not record.is_cross:
            record.key_ids = record.query_ids if record.queries == record.keys else None
            self._latest = record
            return
        if latest is not None and (*latest.batch, latest.queries) == shape:
            record.given_real_queries = latest.real_queries()
        encoder = self._calls.get(0)
        if encoder is not None and (encoder.batch, encoder.keys) == (record.batch, record.keys):
            record.key_ids = encoder.key_ids

    def _observe(
        self, owner: Hashable | None, q: Any, k: Any, v: Any, options: Options, output: Any, is_fixed: bool = False
    ) -> Any:
        number, name = self._place(owner)
        record, earlier = AttentionRecord.of_call(name, q, k, options), self._calls.get(number)
        if is_fixed and (self._silenced(number, record) or self.interventions.replaces(number)):
            raise ValueError(
                "headwise.MultiHeadAttention has no gradients with heads silenced or replaced; use torch.no_grad()"
            )
        # A run's first call decides, since cross-attention looks the same in a step and for one new token.
        if self._is_step is None or not self._stack:
            self._is_step = record.queries == 1 and bool(record.real_keys().sum(-1).max(initial=0) > 1)
        is_step = self._is_step and earlier is not None and (record.queries, record.batch) == (1, earlier.batch)
        self._relate(record)
        if not is_step:
            self._finish([] if earlier is None else [number])
            self.interventions.begin(number)
        output = self._changed(number, record, output)
        around = [] if self._outer is None else self._outer._latest_silences
        record.silenced = self._latest_silences = sorted({*around, *self._silenced(number, record)})
        if self._keeps_values:
            record.v, record.output = copy_of(v, options.value_kind), copy_of(output)
        if is_step and earlier is not None and self._joins_steps:
            self._steps.setdefault(number, Steps(earlier)).add(record)
        elif earlier is None or not is_step or earlier.queries == 1:  # A step does not replace a prompt's map.
            self._calls[number] = record
            self._steps.pop(number, None)
        return output

    def _changed(self, number: int, record: AttentionRecord, output: Any) -> Any:
        self.interventions.add_to_mean(number, record, output)
        output = self.interventions.replaced(number, record, output)
        if silenced := self._silenced(number, record):
            output = output * 1  # Autograd has saved the original.
            (output if output.ndim > 2 else output[None])[..., silenced, :, :] = 0
        return output

    def attend(
        self, attend: Callable[..., Any], q: Any, k: Any, v: Any, options: Options, want_lse: bool
    ) -> tuple[Any, Any]:
        if options.query_starts is not None:
            raise ValueError("capture cannot record varlen_attention; call attention on the sequence that you want")
        token = hooks.observer.set(None)
        try:
            output, lse = (attend if self._outer is None else partial(self._outer.attend, attend))(
                q, k, v, options, want_lse
            )
        finally:
            hooks.observer.reset(token)
        return self._observe(None, q, k, v, options, output), lse

    def record_layer(
        self,
        layer: Hashable,
        options: Options,
        has_gradients: bool,
        q: Any,
        k: Any,
        v: Any,
        output: Any,
        offset: int | None,
    ) -> Any:
        """For `headwise.MultiHeadAttention`."""
        if self._outer is not None:
            output = self._outer.record_layer(layer, options, has_gradients, q, k, v, output, offset)
        return self._observe(layer, q, k, v, options._replace(offset=offset), output, is_fixed=has_gradients)

    def record_model(self, model: _core.Model, given: Any) -> _core.Model:
        """For `headwise.Model`. A head's rows of the output projection are all that it reaches the rest through."""
        copy = (model if self._outer is None else self._outer.record_model(model, given)).copy()
        weights = copy.weights() if self.interventions.silences else {}
        nodes = attention_nodes(copy)
        for number, node in enumerate(nodes.values()):
            if silenced := self.interventions.silenced(number, node["heads"]):
                name = f"{node['name']}.output_weight"
                weights[name].reshape(node["heads"], -1)[silenced] = 0
                copy.set_weights({name: weights[name]})
        if not isinstance(given, str):
            given = {name: x.copy() if isinstance(x, np.ndarray) else x for name, x in given.items()}
        self._finish(None)
        self._native = run = ModelRun(copy, given)
        self._native_silences = self.interventions.silences.union(self._outer._native_silences if self._outer else ())
        # A mean depends on the layers before it, so they go in order.
        for number, index in enumerate(nodes):
            if self.interventions.replaces(number):
                records = [run.layers(sample)[number] for sample in range(run.sample_count)]
                self.interventions.begin(number)
                for record in records:
                    self.interventions.add_to_mean(number, record, record.output)
                for sample, record in enumerate(records):
                    untouched = np.full_like(record.output, np.nan)
                    copy.replace_heads(index, sample, self.interventions.replaced(number, record, untouched, sample))
        return copy

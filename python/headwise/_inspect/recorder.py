"""Numbers the attention calls that run under `capture`, records them, and silences heads."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from .. import _core
from .._engine import hooks
from .._engine.options import Options
from .records import AttentionRecord, attention_nodes, record_model


class Recorder:
    def __init__(self, silences: set[tuple[int, int]]) -> None:
        self.silences = silences
        self._numbers: dict[Hashable, int] = {}
        self._calls: dict[int, AttentionRecord] = {}
        self._native: tuple[_core.Model, Any] | None = None
        #: The names of the PyTorch modules that are running, and the calls so far in the outermost one.
        self._stack: list[str] = []
        self._occurrences: Counter[Hashable] = Counter()

    @contextmanager
    def recording(self, model: Any) -> Iterator[None]:
        def enter(name: str) -> None:
            if hooks.observer.get() is self:
                if not self._stack:
                    self._occurrences.clear()
                self._stack.append(name)

        def leave(*_: Any) -> None:
            if hooks.observer.get() is self and self._stack:
                self._stack.pop()

        with ExitStack() as undo:
            for name, module in model.named_modules() if hasattr(model, "named_modules") else ():
                undo.callback(module.register_forward_pre_hook(lambda *_, name=name: enter(name)).remove)
                undo.callback(module.register_forward_hook(leave, always_call=True).remove)
            hooks.observers.append(self)
            undo.callback(hooks.observers.remove, self)
            undo.callback(hooks.observer.reset, hooks.observer.set(self))
            yield

    def layer_count(self) -> int:
        return len(self._calls) if self._native is None else len(attention_nodes(self._native[0]))

    def layers(self, sample: int) -> list[AttentionRecord]:
        records = (
            [call.sample(sample) for call in self._calls.values()]
            if self._native is None
            else record_model(*self._native, sample)
        )
        return [replace(layer, silenced=self._silenced(number, layer.heads)) for number, layer in enumerate(records)]

    def _silenced(self, layer: int, heads: int) -> list[int]:
        silenced = sorted(head for number, head in self.silences if number == layer)
        if silenced and silenced[-1] >= heads:
            raise ValueError(f"silence names head {silenced[-1]} of layer {layer}, which has {heads} heads, from 0")
        return silenced

    def _record(self, owner: Hashable | None, q: Any, k: Any, options: Options) -> list[int]:
        """A layer is a module, or the nth call of one that is used twice. Returns its heads to silence."""
        place = self._stack[-1] if self._stack else None
        self._occurrences[place] += 1
        key = owner if place is None and owner is not None else (place, self._occurrences[place])
        number = self._numbers.setdefault(key, len(self._numbers))
        record, earlier = AttentionRecord.of_call(place or f"call {number}", q, k, options), self._calls.get(number)
        # A step of generation, with its one query, does not replace the prompt's map.
        if earlier is None or record.q.shape[-2] > 1 or earlier.q.shape[-2] == 1:
            self._calls[number] = record
        return self._silenced(number, record.heads)

    def attend(
        self, attend: Callable[..., Any], q: Any, k: Any, v: Any, options: Options, want_lse: bool
    ) -> tuple[Any, Any]:
        if options.query_starts is not None:
            raise ValueError("capture cannot record varlen_attention; call attention on the sequence that you want")
        token = hooks.observer.set(None)
        try:
            output, lse = attend(q, k, v, options, want_lse)
        finally:
            hooks.observer.reset(token)
        if silenced := self._record(None, q, k, options):
            output = output * 1  # Autograd has saved the original.
            (output if output.ndim > 2 else output[None])[..., silenced, :, :] = 0
        return output, lse

    def record_layer(
        self, layer: Hashable, options: Options, has_gradients: bool, q: Any, k: Any, offset: int | None
    ) -> list[int]:
        """For `headwise.MultiHeadAttention`."""
        silenced = self._record(layer, q, k, options._replace(offset=offset))
        if silenced and has_gradients:
            raise ValueError("headwise.MultiHeadAttention has no gradients with heads silenced; use torch.no_grad()")
        return silenced

    def record_model(self, model: _core.Model, given: Any) -> _core.Model:
        """For `headwise.Model`. A head's rows of the output projection are all that it reaches the rest through."""
        copy = model.copy()
        weights = copy.weights() if self.silences else {}
        for number, node in enumerate(attention_nodes(copy).values()):
            if silenced := self._silenced(number, node["heads"]):
                name = f"{node['name']}.output_weight"
                weights[name].reshape(node["heads"], -1)[silenced] = 0
                copy.set_weights({name: weights[name]})
        if not isinstance(given, str):
            given = {name: x.copy() if isinstance(x, np.ndarray) else x for name, x in given.items()}
        self._native = copy, given
        return copy

"""Changes what heads give to the rest of a model."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._engine.scalars import as_integer
from .records import AttentionRecord, ModelRun, attention_nodes, copy_of

Head = tuple[int, int]
MEAN = "mean"


def as_heads(name: str, pairs: Iterable[Any]) -> set[Head]:
    result = set()
    for pair in pairs:
        if not hasattr(pair, "__len__") or len(pair) != 2 or min(as_integer(name, number) for number in pair) < 0:
            raise ValueError(f"{name} holds {pair!r}; expected pairs (layer, head), each counted from 0")
        result.add((int(pair[0]), int(pair[1])))
    return result


def as_positions(positions: Any) -> list[int] | None:
    if positions is None:
        return None
    return [as_integer("positions", x) for x in (positions if isinstance(positions, Iterable) else [positions])]


def like(output: Any, array: Any) -> Any:
    """`array` as the same kind of thing as `output`. A tensor keeps its gradient."""
    if isinstance(output, np.ndarray):
        return np.asarray(array)
    return array.to(output) if hasattr(array, "detach") else output.new_tensor(np.asarray(array, np.float64))


class Interventions:
    """A source is `MEAN`, another run's `Recorder.outputs`, or numbers that broadcast to `[..., queries, size]`."""

    def __init__(self, silences: set[Head], sources: Mapping[Head, Any], positions: list[int] | None) -> None:
        self.silences, self.sources, self._positions = silences, sources, positions
        #: By layer, for the present input: the sum of the real tokens' outputs and their number; the tokens so far;
        #: and those of the prompt.
        self._sums: dict[int, tuple[Any, int]] = {}
        self._done: dict[int, int] = {}
        self._prompts: dict[int, int] = {}

    def copy(self) -> "Interventions":
        """The same changes, which go on by themselves from the same place in the input."""
        other = Interventions(self.silences, self.sources, self._positions)
        other._sums, other._done, other._prompts = dict(self._sums), dict(self._done), dict(self._prompts)
        return other

    def silenced(self, layer: int, heads: int) -> list[int]:
        return _of_layer("silence", self.silences, layer, heads)

    def replaces(self, layer: int) -> bool:
        return any(number == layer for number, _ in self.sources)

    def begin(self, layer: int) -> None:
        """A new input has come."""
        self._sums.pop(layer, None)
        self._done.pop(layer, None)

    def add_to_mean(self, layer: int, record: AttentionRecord, output: Any) -> None:
        if any(number == layer and source is MEAN for (number, _), source in self.sources.items()):
            real, (total, count) = record.real_queries(), self._sums.get(layer, (0, 0))
            rows = np.moveaxis(copy_of(output), -3, -2)[real]
            self._sums[layer] = total + rows.sum(0, np.float64), count + len(rows)

    def replaced(self, layer: int, record: AttentionRecord, output: Any, sample: int | None = None) -> Any:
        """`sample` is given where a batch comes one sample at a time."""
        heads = _of_layer("replace", self.sources, layer, record.heads)
        if not heads:
            return output
        start = self._done.get(layer, 0) if sample is None else 0
        self._done[layer] = end = start + record.queries
        if start == 0:
            self._prompts[layer] = end
        if sample is not None:
            self.check_positions()
        # By the row of this call: its position, which may count from the prompt's end.
        named = range(start, end) if self._positions is None else self._positions
        places = {
            row: x for x in named if 0 <= (row := x + (self._prompts[layer] if x < 0 else 0) - start) < end - start
        }
        if not places:
            return output
        output = output * 1  # Autograd has saved the original.
        by_head, rows = output if output.ndim > 2 else output[None], list(places)
        for head in heads:
            source, own = self.sources[layer, head], by_head[..., head, :, :]
            if source is MEAN:
                total, count = self._sums[layer]
                source = total[head] / max(count, 1)
            elif callable(source):
                outputs, prompt = source(layer, sample)
                source = self._from_run(layer, head, outputs, prompt, list(places.values()))
            elif source.ndim > 1 and source.shape[-2] == record.queries:
                source = source[..., rows, :]
            given, wanted = list(source.shape), [*own.shape[:-2], len(rows), own.shape[-1]]
            sizes = zip(given[::-1], wanted[::-1], strict=False)
            if len(given) > len(wanted) or any(a not in (1, b) for a, b in sizes):
                raise ValueError(f"replace gives head {layer}.{head} the shape {given}, which does not fit {wanted}")
            own[..., rows, :] = like(output, source)
        return output

    def _from_run(self, layer: int, head: int, outputs: NDArray[Any], prompt: int, places: list[int]) -> NDArray[Any]:
        """One head's outputs at these positions of another run, whose prompt has `prompt` tokens."""
        if self._positions is None and prompt != self._prompts[layer]:
            raise ValueError(
                f"layer {layer} has {self._prompts[layer]} tokens here, and {prompt} in the other run; "
                "give inputs of one length, or positions"
            )
        if missing := [x for x in places if not -prompt <= x < outputs.shape[-2]]:
            raise ValueError(f"the other run has {outputs.shape[-2]} tokens in layer {layer}, and none at {missing[0]}")
        _of_layer("replace", [(layer, head)], layer, outputs.shape[-3])
        return outputs[..., head, :, :][..., [x + prompt if x < 0 else x for x in places], :]

    def check_positions(self) -> None:
        for layer, done in self._done.items():
            for position in self._positions or ():
                if not -self._prompts[layer] <= position < done:
                    raise ValueError(f"positions holds {position}, and layer {layer} had {done} tokens")


def changed_run(model: _core.Model, given: Any, interventions: Interventions) -> ModelRun:
    """On a copy of one of our models. A head's rows of the output projection are all that it reaches the rest by."""
    copy = model.copy()
    weights = copy.weights() if interventions.silences else {}
    nodes = attention_nodes(copy)
    for number, node in enumerate(nodes.values()):
        if silenced := interventions.silenced(number, node["heads"]):
            name = f"{node['name']}.output_weight"
            weights[name].reshape(node["heads"], -1)[silenced] = 0
            copy.set_weights({name: weights[name]})
    if not isinstance(given, str):
        given = {name: x.copy() if isinstance(x, np.ndarray) else x for name, x in given.items()}
    run = ModelRun(copy, given)
    # A mean depends on the layers before it, so they go in order.
    for number, index in enumerate(nodes):
        if interventions.replaces(number):
            records = [run.layers(sample)[number] for sample in range(run.sample_count)]
            interventions.begin(number)
            for record in records:
                interventions.add_to_mean(number, record, record.output)
            for sample, record in enumerate(records):
                untouched = np.full_like(record.output, np.nan)
                copy.replace_heads(index, sample, interventions.replaced(number, record, untouched, sample))
    return run


def _of_layer(name: str, pairs: Iterable[Head], layer: int, count: int) -> list[int]:
    """The heads that `pairs` name in a layer that has `count`."""
    heads = sorted(head for number, head in pairs if number == layer)
    if heads and heads[-1] >= count:
        raise ValueError(f"{name} names head {heads[-1]} of layer {layer}, which has {count} heads, from 0")
    return heads

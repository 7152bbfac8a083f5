"""headwise.capture: the maps and statistics of any model that runs through Headwise."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .._engine.attention import attention_weights
from .._engine.scalars import as_flag, as_integer
from .._io.files import FIGURE_SUFFIXES, StrPath, check_writable, warn_if_misnamed, write_text
from .head_stats import MEANS
from .interventions import MEAN, Head, Interventions, as_heads, as_positions
from .labels import mark_clip, mark_pair, mark_spaces, name_patches, with_tokens
from .media import Media
from .recorder import Recorder
from .records import AttentionRecord
from .returned_maps import asked_stacks, asking_for_maps, refuse_own_attention
from .rollout import Rollout, roll_out, unsupported_reason
from .table import HeadTable, head_rows
from .tokens import known_special_tokens, saved_tokenizer, token_labels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from .page import Page

_NOTHING_RAN = (
    "no attention ran through Headwise in the captured model. Load a transformers model with "
    'attn_implementation="headwise", pass a PyTorch model to headwise.torch.convert, and call the model in the block. '
    "For calls outside a model, use capture(None)"
)


class _Averages:
    """Each input counts once, whatever its length."""

    def __init__(self) -> None:
        self.sums: dict[int, tuple[str, Any, int]] = {}

    def add(self, number: int, record: AttentionRecord) -> None:
        if record.real_queries().any():
            stats, (_, total, count) = record.stats(), self.sums.get(number, ("", 0, 0))
            self.sums[number] = record.name, total + np.array([stats[name] for name in MEANS], np.float64), count + 1

    def table(self, latest: Iterable[tuple[int, AttentionRecord]]) -> HeadTable:
        whole, parts = _Averages(), {}
        whole.sums = dict(self.sums)
        for number, record in latest:
            whole.add(number, record)
            parts[number] = record.part
        return HeadTable(
            row | {"inputs": count}
            for number, (name, total, count) in sorted(whole.sums.items())
            for row in head_rows(number, name, dict(zip(MEANS, total / count, strict=True)), parts.get(number))
        )


class Capture:
    """What `capture` saw in the last run of each layer. Layers are numbered from 0, in the order that they first ran.

    A `layer` is such a number, or a name from `layers`. `sample` picks an entry of the batch. Maps are those before
    dropout.
    """

    def __init__(self, recorder: Recorder, model: Any, averages: _Averages | None = None) -> None:
        self._recorder, self._averages = recorder, averages
        self._name_or_path = getattr(model, "name_or_path", "")
        name = model.summary()["network"] if hasattr(model, "_core") else self._name_or_path
        self._title = name or type(model).__name__
        #: That of the latest report, which `headwise inspect --json` prints too.
        self._reported_rollout: Rollout | None = None

    def _count(self) -> int:
        if count := self._recorder.layer_count():
            return count
        raise ValueError(_NOTHING_RAN)

    def _number(self, layer: int | str) -> int:
        if not isinstance(layer, str):
            return as_integer("layer", layer)
        if layer not in (names := self.layers):
            raise ValueError(f"layer is {layer!r}; expected a number, or a name from `layers`, such as {names[0]!r}")
        return names.index(layer)

    def _layers(self, sample: int, numbers: Iterable[int | str] | None = None) -> list[AttentionRecord]:
        count = self._count()
        chosen = None if numbers is None else list(map(self._number, numbers))
        if beyond := [number for number in chosen or () if not -count <= number < count]:
            raise IndexError(f"layer is {beyond[0]}, and {count} ran, from 0")
        return self._recorder.layers(as_integer("sample", sample), chosen and [number % count for number in chosen])

    @property
    def layers(self) -> list[str]:
        """The layers' names."""
        return [layer.name for layer in self._layers(0)]

    def weights(self, layer: int | str, *, sample: int = 0) -> NDArray[Any]:
        """One layer's full maps: `[heads, queries, keys]`."""
        (record,) = self._layers(sample, [layer])
        weights: NDArray[Any] = attention_weights(record.q, record.k, **record.options)
        return weights

    def _by_head(self, name: str, layer: int | str, sample: int) -> NDArray[Any]:
        (record,) = self._layers(sample, [layer])
        array: NDArray[Any] | None = getattr(record, name)
        if record.has_only_maps:
            raise ValueError(f"{record.name} is attention of the model's own, which gives only its weights")
        if array is None:
            raise ValueError("values and outputs are kept only by capture(model, values=True)")
        array = array.repeat(record.heads // len(array), 0)
        if name == "output":
            array[record.silenced] = 0
        return array

    def queries(self, layer: int | str, *, sample: int = 0) -> NDArray[Any]:
        """`[heads, queries, size]`, as attention got them: after any rotation."""
        return self._by_head("q", layer, sample)

    def keys(self, layer: int | str, *, sample: int = 0) -> NDArray[Any]:
        """`[heads, keys, size]`. Grouped heads each get a copy of their own."""
        return self._by_head("k", layer, sample)

    def values(self, layer: int | str, *, sample: int = 0) -> NDArray[Any]:
        """Like `keys`."""
        return self._by_head("v", layer, sample)

    def outputs(self, layer: int | str, *, sample: int = 0) -> NDArray[Any]:
        """`[heads, queries, size]`: after any change, and before the output projection."""
        return self._by_head("output", layer, sample)

    def mean_stats(self) -> HeadTable:
        """The means of `stats` over every input that ran in the block, and the number of those `inputs`."""
        if self._averages is None:
            raise ValueError("statistics are added up only by capture(model, average=True)")
        self._count()
        return self._averages.table(self._recorder.every_sample())

    def stats(self, *, sample: int = 0, audio: Any = None) -> HeadTable:
        """For each head: its `layer`, `head`, `name`, `part` and what `head_stats` gives, without padding.

        Whisper's input does not say where a clip ends. Given the `audio`, as in `report`, later frames are no queries.
        """
        table, layers = HeadTable(), self._layers(sample)
        if (loudness := Media.of(None, audio).loudness) is not None:
            mark_clip(layers, len(loudness))
        for number, record in enumerate(layers):
            stats = record.stats()
            table += head_rows(number, record.name, {name: stats[name] for name in (*MEANS, "received")}, record.part)
        return table

    def rollout(
        self,
        position: int | None = None,
        *,
        layers: Iterable[int | str] | None = None,
        sample: int = 0,
        on_progress: Callable[[int, int], object] | None = None,
    ) -> NDArray[Any]:
        """How much each token of the input reaches `position` through all layers, or through `layers`.

        The default is a decoder's last real token, and an encoder's first.
        """
        records = self._layers(sample, None if layers is None else list(layers) or None)
        return roll_out(records, None if position is None else as_integer("position", position), on_progress).shares

    def _labelled(
        self, sample: int, tokens: Sequence[str] | None, target_tokens: Sequence[str] | None, tokenizer: Any = None
    ) -> tuple[list[AttentionRecord], set[str]]:
        """The layers with their tokens, given or else the tokenizer's for the recorded ids, and its special tokens."""
        layers = self._layers(sample)
        texts = {tuple(ids.tolist()) for x in layers for ids in (x.query_ids, x.key_ids) if ids is not None}
        if texts and (tokenizer is not None or tokens is None):
            tokenizer = saved_tokenizer(self._name_or_path) if tokenizer is None else tokenizer
            known = {} if tokenizer is None else {ids: token_labels(tokenizer, list(ids)) for ids in texts}
            for layer in layers:
                sides = (
                    None if ids is None else known.get(tuple(ids.tolist())) for ids in (layer.query_ids, layer.key_ids)
                )
                layer.query_tokens, layer.key_tokens = sides
        return with_tokens(layers, tokens, target_tokens), known_special_tokens(tokenizer)

    def report(
        self,
        path: StrPath | None = None,
        *,
        tokens: Sequence[str] | None = None,
        target_tokens: Sequence[str] | None = None,
        image: Any = None,
        heads: Iterable[Head] = (),
        sample: int = 0,
        title: str | None = None,
        tokenizer: Any = None,
        audio: Any = None,
        position: int | None = None,
        rollout: bool = False,
        second_text_start: int | None = None,
        offsets: Any = None,
    ) -> "Page | Figure":
        """Writes one offline page to `path`, and returns what a notebook shows.

        `tokens` label the sequence, and `target_tokens` a decoder's. A transformers model needs neither if its
        `tokenizer` is given or saved beside it. `image`, a path, array or PIL image, goes under a vision model's
        patches, and `audio`, a path or (samples, rate), under a speech model's frames. Past 256 tokens only `heads`,
        as (layer, head) pairs, keep every weight. `position` is the token of the page's rollout. The second of a pair
        of texts is marked from the token `second_text_start`, or else from after an encoder's first separator.
        `offsets`, a tokenizer's `offset_mapping` for this sample, put the spaces where the text has them.

        A .png, .svg or .pdf gets a figure, which is returned: of `heads`, of every head, or of the `rollout`.
        """
        from .page import render

        if path is not None:
            check_writable(Path(path), *(Path(file) for file in (image, audio) if isinstance(file, (str, Path))))
        layers, special = self._labelled(sample, tokens, target_tokens, tokenizer)
        chosen = as_heads("heads", heads)
        for number, head in chosen:
            if number >= len(layers) or head >= layers[number].heads:
                last = f"layer is {len(layers) - 1}" if number >= len(layers) else f"is {layers[number].heads - 1}"
                raise ValueError(
                    f"the model has no head {head} in layer {number}; both count from 0, and the last {last}"
                )
        if any(0 in (layer.queries, layer.keys) for layer in layers):
            raise ValueError("a layer had no tokens, so there is nothing to show")
        media = Media.of(image, audio)
        start = None if second_text_start is None else as_integer("second_text_start", second_text_start)
        mark_pair(layers, start, special)
        if offsets is not None:
            mark_spaces(layers, offsets)
        if media.loudness is not None:
            mark_clip(layers, len(media.loudness))
        name_patches(layers, image is not None)
        is_figure = path is not None and Path(path).suffix.lower() in FIGURE_SUFFIXES
        position = None if position is None else as_integer("position", position)
        is_asked = as_flag("rollout", rollout) or position is not None
        rolled = roll_out(layers, position) if is_asked or not (is_figure or unsupported_reason(layers)) else None
        self._reported_rollout = rolled
        if path is not None and is_figure:
            from .._io.plots import save_figure
            from . import figures

            figure = (
                figures.of_maps(layers, chosen)
                if rolled is None
                else figures.of_rollout(rolled, layers[rolled.source], media)
            )
            if title is not None:
                figure.suptitle(title, parse_math=False)
            save_figure(figure, Path(path), figures.DOTS_PER_INCH)
            return figure
        page = render(self._title if title is None else title, layers, chosen, media, rolled, special)
        if path is not None:
            warn_if_misnamed(Path(path), "an HTML page", "for a figure, end the name in .png, .svg or .pdf")
            write_text(Path(path), page.html)
        return page

    def _repr_html_(self) -> str | None:
        return self.report()._repr_html_()


def _source(source: Any) -> Any:
    if isinstance(source, Capture):
        return source._recorder.outputs
    if isinstance(source, str) and source == MEAN:
        return MEAN
    if not hasattr(source, "detach") and (source := np.asarray(source)).dtype.kind not in "biuf":
        raise ValueError(f'replace holds {str(source)[:40]!r}; expected "mean", another capture, or numbers')
    return source


@contextmanager
def capture(
    model: Any,
    silence: Iterable[Head] = (),
    *,
    replace: Mapping[Head, Any] | None = None,
    positions: int | Iterable[int] | None = None,
    values: bool = False,
    steps: bool = False,
    average: bool = False,
) -> Iterator[Capture]:
    """Records the attention that `model` runs through Headwise inside the block, in this thread or task.

    Args:
        model: A PyTorch, transformers or Keras model that has been switched to Headwise, a `headwise.Model` or a
            `headwise.MultiHeadAttention`. Other models are left alone. None, or anything else, stands for every call.
            A transformers model with attention of its own, such as MPNet, is seen by the maps that it returns.
        silence: Heads whose output is zeroed, as (layer, head) pairs.
        replace: For such pairs, what takes the output's place: "mean", another capture, or numbers.
        positions: The tokens at which `replace` acts. Negative ones count from the prompt's end.
        values: Keep each head's values and output too.
        steps: Join the steps of generation into one map.
        average: Add up the statistics of every input that runs in the block, for `mean_stats`.
    """
    if not isinstance(replace, (Mapping, type(None))):
        raise TypeError(f'replace is a {type(replace).__name__}; expected a dict such as {{(9, 9): "mean"}}')
    sources = {as_heads("replace", [head]).pop(): _source(source) for head, source in (replace or {}).items()}
    if positions is not None and replace is None:
        raise ValueError("positions are where `replace` acts; to silence a head there, replace it by 0")
    interventions = Interventions(as_heads("silence", silence), sources, as_positions(positions))
    averages = _Averages() if as_flag("average", average) else None
    recorder = Recorder(
        interventions,
        keeps_values=as_flag("values", values),
        joins_steps=as_flag("steps", steps),
        on_finished=None if averages is None else averages.add,
    )
    is_changed = bool(interventions.silences or sources)
    with recorder.recording(model), asking_for_maps(recorder, [] if is_changed else asked_stacks(model)):
        yield Capture(recorder, model, averages)
    if (count := recorder.layer_count()) == 0 and is_changed:
        refuse_own_attention(model)
    for name, heads in (("silence", interventions.silences), ("replace", sources)):
        if missed := sorted(layer for layer, _ in heads if layer >= count):
            raise ValueError(f"{name} names layer {missed[0]}, but only {count} ran, from 0" if count else _NOTHING_RAN)
    recorder.interventions.check_positions()

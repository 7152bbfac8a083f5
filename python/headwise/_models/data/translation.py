"""An encoder-decoder's texts: sources, with or without their targets."""

from collections.abc import Callable
from typing import NamedTuple

from ... import _core
from ..._io.log import log
from ..._io.tables import Row
from .arrays import Arrays
from .layout import Layout
from .sources import encode
from .spec import DataSpec


class Translations(NamedTuple):
    texts: list[str]
    #: How many have the same tokens as their targets, and how many have a target.
    matches: int
    targets: int


class TranslationSource:
    def __init__(self, model: _core.Model, spec: DataSpec, layout: Layout, training: bool, tokens: str | None) -> None:
        self._model, self._spec, self._training, self._tokens = model, spec, training, tokens
        #: What the translations are written beside.
        self.table = table = layout.table
        source, target = (layout.roles.get(slot.name) for slot in spec.inputs)
        self._sources = table.column(source[0]) if source else []
        self._targets = table.column(target[0]) if target else [""] * len(table.rows)
        self.has_labels = any(self._targets) or training
        self._require(self._sources, "the source is missing")
        self._is_partly_labelled = self.has_labels and not training and "" in self._targets
        without_target = [row for row, text in zip(table.rows, self._targets, strict=True) if not text]
        self.rows = table.skipping(without_target) if self._is_partly_labelled else table

    def _require(self, texts: list[str], complaint: str) -> None:
        missing: Row | None = next((row for row, text in zip(self.table.rows, texts, strict=True) if not text), None)
        if missing is not None:
            raise self.table.error(missing, complaint)

    def _encoded(self, sources: list[str], targets: list[str]) -> Arrays:
        return encode(self._model, self._spec, sources, targets, self._training, self._tokens)

    def inputs(self) -> Arrays:
        """The decoder reads each target, as in training, so a row with none has no sample."""
        if not self._is_partly_labelled:
            self._require(self._targets, "the target is missing")
        sources = [source for source, target in zip(self._sources, self._targets, strict=True) if target]
        return self._encoded(sources, list(filter(None, self._targets)))

    def scored(self) -> Arrays:
        if self._is_partly_labelled:
            missing = self._targets.count("")
            log.info("%s: rows with no target are not scored, and it has %d", self.table.path, missing)
        return self.inputs()

    def translate(
        self,
        max_tokens: int = _core.MAX_GENERATED_TOKENS,
        temperature: float = 0.0,
        seed: int = 0,
        progress: Callable[[int, int], object] | None = None,
    ) -> Translations:
        """The decoder reads its own output."""
        sources = self._encoded(self._sources, [])[self._spec.names[0]]
        texts, matches, unfinished = self._model.translate(
            sources, self._targets, max_tokens, temperature, seed, progress
        )
        if unfinished:
            log.warning("%d translations reached the most tokens that they may have, and were cut", unfinished)
        return Translations(texts, matches, len(texts) - self._targets.count(""))

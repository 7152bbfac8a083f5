"""What a model asks of its data."""

import math
from dataclasses import dataclass

from ... import _core


@dataclass(frozen=True)
class ArraySpec:
    """One array that the data must hold."""

    name: str
    #: Without the batch. None is a free length.
    shape: tuple[int | None, ...]
    #: How many distinct integers it may hold, or None for real numbers.
    ids: int | None

    @property
    def size(self) -> int | None:
        """The numbers in one sample, unless its length is free."""
        return None if None in self.shape else math.prod(size or 1 for size in self.shape)


class DataSpec:
    def __init__(self, model: _core.Model) -> None:
        summary, state = model.summary(), model.describe()
        language, nodes = model.language(), model.graph()["nodes"]
        *self.inputs, self.labels = (ArraySpec(row["name"], tuple(row["shape"]), row["ids"]) for row in summary["data"])
        self.network: str = summary["network"]
        self.loss: str = summary["loss"]
        self.batch_first: bool = summary["batch_first"]
        self.output_shape: tuple[int | None, ...] = tuple(nodes[-1]["shape"])
        self.units: int = nodes[-1]["shape"][-1]
        #: none, whole, each_token, causal or encoder_decoder
        self.task: str = state["text_task"]
        self.is_language_model: bool = self.task == "causal" and state["generates"]
        #: For each input of text, the least and the most positions that a batch gets.
        self.text_lengths: list[list[int]] = state["text_lengths"]
        self.is_trained: bool = state["steps"] > 0
        self.has_vocabulary: bool = language["source"] is not None
        self.classes: list[str] = language["classes"]
        #: For each array, the names of the columns that the model was trained on.
        self.columns: dict[str, list[str]] = language.get("columns", {})
        self.output_tokens: list[str] = (language["target"] or {}).get("tokens", [])
        self.last_activation: str | None = nodes[-1].get("function")
        self.gives_logits: bool = state["gives_logits"]
        #: The inputs whose zeros are padding.
        self.masked: set[str] = {nodes[node["padding"]]["name"] for node in nodes if node["padding"] is not None}

    @property
    def translates(self) -> bool:
        return self.task == "encoder_decoder" and self.has_vocabulary

    @property
    def may_tag(self) -> bool:
        """A network that cannot look ahead may learn either tags or the next token."""
        return self.task == "each_token" or (self.task == "causal" and not self.is_language_model)

    @property
    def names(self) -> list[str]:
        return [slot.name for slot in (*self.inputs, self.labels)]

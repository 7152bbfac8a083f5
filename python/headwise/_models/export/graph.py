"""A model's checked graph, as the exporters see it."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from ... import _core


@dataclass(eq=False)
class Node:
    """One primitive. Its operation's own fields are read as `node["heads"]`."""

    fields: dict[str, Any]
    inputs: list["Node"]
    #: The token input whose zeros are this sequence's padding.
    padding: "Node | None"
    #: By the last part of their names. A matrix is [inputs, outputs].
    weights: dict[str, NDArray[Any]]

    def __getitem__(self, key: str) -> Any:
        return self.fields[key]

    def unknown(self) -> NotImplementedError:
        """For an exporter to raise, where it would otherwise write another network."""
        return NotImplementedError(f"{self['name']} is the primitive {self.op!r}, which cannot be exported there")

    @property
    def op(self) -> str:
        return str(self["op"])

    @property
    def width(self) -> int:
        return int(self["shape"][-1])

    @property
    def is_sequence(self) -> bool:
        return len(self["shape"]) > 1 or bool(self.fields.get("tokens"))

    @property
    def keys(self) -> "Node":
        """What an attention node attends to."""
        return self.inputs[-1]


class Graph:
    def __init__(self, model: _core.Model) -> None:
        described, weights = model.graph(), model.weights()
        self.name: str = described["name"]
        self.batch_first: bool = described["batch_first"]
        self.nodes: list[Node] = []
        for fields in described["nodes"]:
            own = {name.rpartition(".")[2]: weights[name] for name in fields["weights"]}
            padding = None if fields["padding"] is None else self.nodes[fields["padding"]]
            self.nodes.append(Node(fields, [self.nodes[index] for index in fields["inputs"]], padding, own))
        self.inputs = [node for node in self.nodes if node.op == "input"]
        self.output = self.nodes[-1]

    def is_length_first(self, node: Node) -> bool:
        """Whether the caller sees this input or output with its length before its batch."""
        return node.is_sequence and not self.batch_first

    def external_shape(self, node: Node) -> list[int | str]:
        """An input's or the output's shape as the caller sees it."""
        shape: list[int | str] = ["batch", *("length" if size is None else size for size in node["shape"])]
        if self.is_length_first(node):
            shape[:2] = shape[1::-1]
        return shape

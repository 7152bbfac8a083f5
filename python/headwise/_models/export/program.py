"""A graph as the steps and variables of a program that a person would write. PyTorch and Keras share it."""

import builtins
import itertools
import keyword
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from . import keras_parts, torch_parts
from .graph import Graph, Node

_LINE_LENGTH = 120
_IMPORTS = ("torch", "nn", "F", "keras", "layers", "ops", "np", "math", "Path")
#: The names that exported source uses itself.
_TAKEN = frozenset([*_IMPORTS, *torch_parts.PARTS, *keras_parts.PARTS, "WEIGHTS", "load", "build", "self", "inputs"])
#: Python's own. `input` is the usual name of a model's argument, and may hide the built-in.
_RESERVED = frozenset([*keyword.kwlist, *dir(builtins)]) - {"input"}


@dataclass
class Block:
    """One block of a TransformerEncoder or TransformerDecoder."""

    attentions: list[Node]
    norms: list[Node]
    denses: list[Node]
    activation: str
    norm_first: bool

    @property
    def settings(self) -> dict[str, object]:
        """The keywords that both frameworks' exported blocks take, with None for a default."""
        attention, epsilon = self.attentions[0], float(self.norms[0]["epsilon"])
        given = {"dropout": attention["dropout"], "causal": attention["causal"], "norm_first": self.norm_first}
        return {name: x or None for name, x in given.items()} | {"epsilon": None if epsilon == 1e-5 else epsilon}

    @property
    def memory(self) -> Node | None:
        return self.attentions[1].keys if len(self.attentions) > 1 else None


@dataclass
class Step:
    #: For its layer. Steps that share weights share a name.
    name: str
    first: Node
    last: Node
    inputs: list[Node]
    block: Block | None = None

    @property
    def activation(self) -> str:
        return "linear" if self.last.op != "activation" else str(self.last["function"])


def call(function: str, *arguments: str | None, **keywords: object) -> str:
    """Source for a call, without the arguments that are None."""
    named = (f"{name}={value}" for name, value in keywords.items() if value is not None)
    return f"{function}({', '.join([*filter(None, arguments), *named])})"


def _wrapped(line: str) -> Iterator[str]:
    """Breaks a long line that ends in a call, after each of that call's arguments."""
    depth, cuts = 0, []
    for position, character in enumerate(line):
        if character in "([" and (depth := depth + 1) == 1:
            cuts = [position + 1]
        elif character in ")]":
            depth -= 1
        elif character == "," and depth == 1:
            cuts.append(position + 1)
    if len(line) <= _LINE_LENGTH or len(cuts) < 2 or not line.endswith(")"):
        yield line
        return
    indent = line[: len(line) - len(line.lstrip())]
    yield line[: cuts[0]]
    for start, end in itertools.pairwise([*cuts, len(line)]):
        yield f"{indent}    {line[start : end - 1].strip()},"
    yield f"{indent})"


def indented(lines: Iterable[str], depth: int) -> str:
    return "\n".join(part for line in lines for part in _wrapped("    " * depth + line))


def _block(nodes: list[Node]) -> Block:
    def of(op: str) -> list[Node]:
        return [node for node in nodes if node.op == op]

    for node in nodes:
        if node.op not in ("attention", "layer_norm", "dense", "activation", "dropout", "add"):
            raise node.unknown()
    function = next((node["function"] for node in of("activation")), "linear")
    return Block(of("attention"), of("layer_norm"), of("dense"), function, nodes[0].op == "layer_norm")


def _steps(graph: Graph) -> Iterator[Step]:
    """One for each layer, or for each block of a layer that has blocks."""
    owners: dict[str, str] = {}
    computed = (node for node in graph.nodes if node.op != "input")
    for layer, group in itertools.groupby(computed, lambda node: node["layer"]):
        nodes = list(group)
        name = layer.replace("multi_head_", "").replace("transformer_", "").replace("layer_normalization", "norm")
        # A layer that reads a second sequence of tokens first embeds it.
        while len(nodes) > 1 and nodes[0].op in ("embedding", "positions"):
            node = nodes.pop(0)
            own_name = owners[node["weights"][0]] if node.weights else f"{name}_positions_{len(nodes)}"
            yield Step(own_name, node, node, node.inputs)
        if nodes[0]["block"] is not None:
            blocks = [list(members) for _, members in itertools.groupby(nodes, lambda node: node["block"])]
            for number, members in enumerate(blocks, 1):
                block = _block(members)
                inputs = [members[0].inputs[0], *filter(None, [block.memory])]
                own_name = f"{name}_block_{number}" if len(blocks) > 1 else name
                yield Step(own_name, members[0], members[-1], inputs, block)
        else:
            for node in nodes[1:]:
                if node.op != "activation":
                    raise node.unknown()
            owners |= dict.fromkeys(nodes[0]["weights"], name)
            yield Step(name, nodes[0], nodes[-1], nodes[0].inputs)


class Program:
    """Each input names a variable that its stream flows through. A value that is needed later gets another."""

    def __init__(self, graph: Graph) -> None:
        self.steps = list(_steps(graph))
        self._taken = {*_TAKEN, *(step.name for step in self.steps)}
        self.name = self._unique_name(graph.name)
        self._variables = {node: self._unique_name(node["name"]) for node in graph.inputs}
        self.parameters = dict(self._variables)
        hidden = [node for node in graph.inputs if any(other.padding is node for other in graph.nodes)]
        self._masks = {node: self._unique_name(f"{self.parameters[node]}_padding") for node in hidden}
        self._reads_left = Counter(node for step in self.steps for node in step.inputs)
        self._spare: list[str] = []

    def _unique_name(self, wanted: str) -> str:
        """Users' names stay names: nothing but letters, digits and underscores reaches the source."""
        base = re.sub(r"\W", "_", wanted, flags=re.ASCII).lstrip("_0123456789") or "input"
        candidates = itertools.chain([base], (f"{base}_{number}" for number in itertools.count(2)))
        name = next(name for name in candidates if name not in self._taken and name not in _RESERVED)
        self._taken.add(name)
        return name

    def mask_lines(self, comparison: str) -> list[str]:
        return [f"{mask} = {comparison.format(self.parameters[node])}" for node, mask in self._masks.items()]

    def padding_of(self, node: Node | None) -> str | None:
        return None if node is None or node.padding is None else self._masks[node.padding]

    def masks_of(self, attention: Node) -> dict[str, object]:
        """The keywords of the exported `attend`, with None for a default."""
        padding = self.padding_of(attention.keys)
        return {"padding": padding, "causal": attention["causal"] or None, "window": attention["window"]}

    def variable(self, node: Node) -> str:
        return self._variables[node]

    def begin(self, step: Step) -> tuple[list[str], list[str]]:
        """Lines to put before the step, and its inputs' variables. Its result goes to the first of those."""
        names = [self._variables[node] for node in step.inputs]
        self._reads_left.subtract(step.inputs)
        self._variables[step.last] = names[0]
        ends_residual = step.first.op == "add" and self._reads_left[step.inputs[1]] == 0
        if ends_residual and names[1] not in self.parameters.values():
            self._spare.append(names[1])
        if self._reads_left[step.inputs[0]] == 0:
            return [], names
        kept = self._variables[step.inputs[0]] = self._spare.pop() if self._spare else self._unique_name("residual")
        return [f"{kept} = {names[0]}"], names


def describe_shapes(graph: Graph, program: Program) -> str:
    """For a docstring."""
    lines = []
    for node in (*graph.inputs, graph.output):
        kind = " token ids" if node.fields.get("tokens") else ""
        shape = ", ".join(map(str, graph.external_shape(node)))
        lines.append(f"    {program.parameters.get(node, 'returns')}: [{shape}]{kind}")
    return "\n".join(lines)


def with_parts(parts: dict[str, str], source: str) -> str:
    """The definitions in `parts` that `source` uses, directly or not. Each uses only earlier ones."""
    used: list[str] = []
    for name, text in reversed(parts.items()):
        if any(re.search(rf"(?<![\w.]){name}\(", user) for user in (source, *used)):
            used.insert(0, text.strip())
    return "".join(f"{text}\n\n\n" for text in used)

"""Epochs of the native trainer, against PyTorch's stock layers with fused Adam."""

import re
from collections.abc import Iterator

import torch
from torch import nn

from .. import _shifted_copy
from .._export.graph import Graph
from .._export.torch_source import torch_source
from .._model import Model
from .workload import OURS, Workload

_STOCK_NAMES = {
    r"embedding_1": "embedding",
    r"encoder_1_block_(\d+)": r"blocks.\1",
    r"encoder_1": "blocks.1",
    r"\.attention": ".self_attn",
    r"feed_forward\.0": "linear1",
    r"feed_forward\.3": "linear2",
    r"norms\.1": "norm2",
    r"norms\.0": "norm1",
    r"output_1": "output",
}


class _Stock(nn.Module):
    def __init__(self, length: int, width: int, blocks: int, heads: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_shifted_copy.TOKEN_VALUES, width)
        angles = torch.arange(length)[:, None] * 10000 ** (-torch.arange(0, width, 2) / width)
        self.positions = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)
        self.blocks = nn.ModuleDict(
            {
                str(n + 1): nn.TransformerEncoderLayer(width, heads, 2 * width, 0.0, batch_first=True)
                for n in range(blocks)
            }
        )
        self.output = nn.Linear(width, _shifted_copy.TOKEN_VALUES)

    def copy_weights(self, model: Model) -> None:
        state = {}
        for name, array in torch_source(Graph(model._core), "")[1].items():
            for pattern, replacement in _STOCK_NAMES.items():
                name = re.sub(pattern, replacement, name)
            state[name] = torch.from_numpy(array)
        self.load_state_dict(state)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens) + self.positions
        for block in self.blocks.values():
            x = block(x)
        logits: torch.Tensor = self.output(x)
        return logits


def _workload(name: str, samples: int, batch: int, length: int, width: int, blocks: int) -> Workload:
    heads = 4
    data = _shifted_copy.make_data(samples, length, 0)
    x, y = torch.from_numpy(data["x"]), torch.from_numpy(data["y"])
    ours = Model(_shifted_copy.source(heads, length, width=width, blocks=blocks, batch=batch))
    stock = _Stock(length, width, blocks, heads)
    optimizer = torch.optim.Adam(stock.parameters(), lr=0.001, fused=True)
    first_weights = ours.get_weights()

    def stock_epoch(order: torch.Tensor) -> list[float]:
        losses = []
        for chosen in order.split(batch):
            loss = nn.functional.cross_entropy(stock(x[chosen]).flatten(0, 1), y[chosen].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    def check() -> float:
        """The first steps' losses, from the same weights."""
        count, losses = min(10 * batch, samples), []
        stock.copy_weights(ours)
        first = {key: array[:count] for key, array in data.items()}
        ours.train(first, epochs=1, shuffle=False, on_step=lambda step: losses.append(step.loss))
        return max(abs(a - b) for a, b in zip(losses, stock_epoch(torch.arange(count)), strict=True))

    # Each epoch starts from the first weights: once the task is learned, denormal gradients can slow PyTorch down.
    stock.copy_weights(ours)
    first_state = {key: value.clone() for key, value in stock.state_dict().items()}

    def run_ours() -> None:
        ours.set_weights(first_weights)
        ours.train(data, epochs=1)

    def run_stock() -> None:
        stock.load_state_dict(first_state)
        stock_epoch(torch.randperm(samples))

    per_token = 6 * (blocks * 8 * width * width + width * _shifted_copy.TOKEN_VALUES) + blocks * 14 * length * width
    shape = f"{samples} × {length}, width {width} × {blocks}"
    return Workload(
        name, shape, {OURS: run_ours, "PyTorch": run_stock}, operations=samples * length * per_token, check=check
    )


def epoch_workloads() -> Iterator[Workload]:
    yield _workload("Shifted copy", samples=10_000, batch=64, length=20, width=64, blocks=1)
    yield _workload("Larger model", samples=64, batch=16, length=256, width=256, blocks=4)

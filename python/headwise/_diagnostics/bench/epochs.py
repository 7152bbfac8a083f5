"""Epochs of the native trainer, against PyTorch's stock layers with fused Adam."""

import re
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

from ..._models import shifted_copy
from ..._models.export.graph import Graph
from ..._models.export.torch_source import torch_source
from ..._models.model import Model
from .workload import OURS, Settings, Workload

_HEADS = 4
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
    def __init__(self, length: int, width: int, blocks: int, activation: str) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shifted_copy.TOKEN_VALUES, width)
        angles = torch.arange(length)[:, None] * 10000 ** (-torch.arange(0, width, 2) / width)
        self.positions = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)
        self.blocks = nn.ModuleDict(
            {
                str(n + 1): nn.TransformerEncoderLayer(width, _HEADS, 2 * width, 0.0, activation, batch_first=True)
                for n in range(blocks)
            }
        )
        self.output = nn.Linear(width, shifted_copy.TOKEN_VALUES)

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


class _ModelPair:
    """One model in both frameworks, with the same first weights and the same data."""

    def __init__(self, samples: int, batch: int, length: int, width: int, blocks: int, activation: str) -> None:
        self._batch = batch
        self._data = shifted_copy.make_data(samples, length, 0)
        self._ours = Model(
            shifted_copy.source(_HEADS, length, width=width, blocks=blocks, batch=batch, activation=activation)
        )
        self._stock = _Stock(length, width, blocks, activation)
        self._stock.copy_weights(self._ours)
        self._optimizer = torch.optim.Adam(self._stock.parameters(), lr=0.001, fused=True)
        self._first_weights = self._ours.get_weights()
        self._first_state = {key: value.clone() for key, value in self._stock.state_dict().items()}

    def _train_stock(self, order: torch.Tensor) -> list[float]:
        x, y = torch.from_numpy(self._data["x"]), torch.from_numpy(self._data["y"])
        losses = []
        for chosen in order.split(self._batch):
            loss = nn.functional.cross_entropy(self._stock(x[chosen]).flatten(0, 1), y[chosen].flatten())
            self._optimizer.zero_grad()
            loss.backward()
            self._optimizer.step()
            losses.append(loss.item())
        return losses

    def loss_difference(self, steps: int) -> float:
        """The largest over the first steps."""
        first, losses = {key: array[: steps * self._batch] for key, array in self._data.items()}, []
        self._ours.train(first, epochs=1, shuffle=False, on_step=lambda step: losses.append(step.loss))
        stock_losses = self._train_stock(torch.arange(len(first["x"])))
        return max(abs(a - b) for a, b in zip(losses, stock_losses, strict=True))

    # Each epoch starts from the first weights: once the task is learned, denormal gradients can slow PyTorch down.
    def our_epoch(self) -> None:
        self._ours.set_weights(self._first_weights)
        self._ours.train(self._data, epochs=1)

    def stock_epoch(self) -> None:
        self._stock.load_state_dict(self._first_state)
        self._train_stock(torch.randperm(len(self._data["x"])))


def _workload(name: str, samples: int, batch: int, length: int, width: int, blocks: int) -> Workload:
    twins = partial(_ModelPair, samples, batch, length, width, blocks)
    timed = twins("relu")

    def check() -> float:
        """Rounding decides the slope of a ReLU near zero, and parts even PyTorch's float32 from its float64 by 6e-5
        in one step. So steps after the first are compared on the same model with a smooth activation."""
        return max(timed.loss_difference(steps=1), twins("gelu").loss_difference(steps=10))

    per_token = 6 * (blocks * 8 * width * width + width * shifted_copy.TOKEN_VALUES) + blocks * 14 * length * width
    return Workload(
        name,
        f"{samples} × {length}, width {width} × {blocks}",
        {OURS: timed.our_epoch, "PyTorch": timed.stock_epoch},
        operations=samples * length * per_token,
        tolerance=2e-5,
        check=check,
    )


def epoch_workloads(_: Settings) -> Iterator[Workload]:
    yield _workload("Shifted copy", samples=10_000, batch=64, length=20, width=64, blocks=1)
    yield _workload("Larger model", samples=64, batch=16, length=256, width=256, blocks=4)

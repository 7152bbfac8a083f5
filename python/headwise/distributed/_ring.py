"""The two passes of one rank: each computes on one transfer of keys while the next is on its way."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._engine.options import Options
from ..torch import _kernels
from ._layouts import Chunk
from ._route import Reach, Step, Transfer, overlap


class Keys(NamedTuple):
    """Tensors whose rows are the keys of `span`: k and v, or their gradients."""

    span: range
    tensors: tuple[Tensor, ...]

    def zeroed(self) -> "Keys":
        return Keys(self.span, tuple(x.zero_() for x in self.tensors))

    def cut(self, span: range) -> "Keys":
        return Keys(span, tuple(x.narrow(-2, span.start - self.span.start, len(span)) for x in self.tensors))


def _add(totals: tuple[Tensor | None, ...], terms: tuple[Tensor | None, ...]) -> None:
    for total, term in zip(totals, terms, strict=True):
        if total is not None and term is not None:
            total += term


def _merge(output: Tensor, statistics: Tensor, part: Tensor, its_statistics: Tensor) -> None:
    """In place. Maximum and sum stay apart, since a huge maximum would absorb the sum in one log-sum-exp."""
    maxima, sums = torch.stack([statistics, its_statistics]).unbind(-1)
    maximum = maxima.where(sums != 0, -torch.inf).amax(0)
    masses = torch.where(sums == 0, 0, sums * (maxima - maximum).exp())
    total = masses.sum(0)
    shares = torch.where(total == 0, 0, masses / total)[..., None]
    output.mul_(shares[0]).addcmul_(part, shares[1])
    statistics.copy_(torch.stack([maximum, total], -1))


@dataclass
class Ring:
    group: dist.ProcessGroup
    #: This rank's.
    query_chunks: list[Chunk]
    key_chunks: list[Chunk]
    reach: Reach
    route: list[Step]
    all_keys: int
    #: Of this rank's output.
    shape: tuple[int, ...]

    def _own(self, *tensors: Tensor) -> list[Keys]:
        """This rank's tensors, cut into its chunks of keys."""
        return [
            Keys(range(first, first + size), tuple(x.narrow(-2, start, size) for x in tensors))
            for first, start, size in self.key_chunks
        ]

    def _start(self, sends: list[tuple[Transfer, Keys]], receives: list[tuple[Transfer, Keys]], tag: int) -> list[Any]:
        """Both ends list their transfers in one order, which is what NCCL matches them by."""
        operations = [
            dist.P2POp(
                operation, x.contiguous(), group=self.group, group_peer=transfer.peer, tag=tag + 2 * transfer.part + i
            )
            for operation, transfers in ((dist.irecv, receives), (dist.isend, sends))
            for transfer, keys in transfers
            for i, x in enumerate(keys.tensors)
            if x.numel() > 0
        ]
        return list(dist.batch_isend_irecv(operations)) if operations else []

    @staticmethod
    def _empty(span: range, like: tuple[Tensor, ...]) -> Keys:
        return Keys(span, tuple(x.new_empty(*x.shape[:-2], len(span), x.shape[-1]) for x in like))

    def _circulate(self, k: Tensor, v: Tensor) -> Iterator[tuple[Step | None, list[Keys]]]:
        """Gives this rank's own keys, and then what it reads in each step, with the next step's under way."""
        own = self._own(k, v)
        held = at_home = {(self.group.rank(), part): keys for part, keys in enumerate(own)}
        current: tuple[Step | None, list[Keys]] = None, own
        for step in self.route:
            arriving = [(transfer, self._empty(transfer.keys, (k, v))) for transfer in step.receives]
            leaving = [(transfer, held[transfer[:2]].cut(transfer.keys)) for transfer in step.sends]
            requests = self._start(leaving, arriving, 0)
            yield current
            _wait(requests)
            held = at_home | {transfer[:2]: keys for transfer, keys in arriving}
            current = step, [held[transfer[:2]].cut(transfer.keys) for transfer in step.reads]
        yield current

    def _blocks(self, q: Tensor, keys: Keys, options: Options) -> Iterator[tuple[slice, range, Any]]:
        """For each chunk of queries that sees any of `keys`: its rows, those keys, and the engine's call."""
        for chunk, bounds in zip(self.query_chunks, self.reach, strict=True):
            if span := overlap(keys.span, bounds):
                rows = slice(chunk.start, chunk.start + chunk.size)
                mask, bias = (x if x is None else x[..., span.start : span.stop] for x in (options.mask, options.bias))
                own = options._replace(mask=mask, bias=bias, sinks=None)
                block = chunk.first, span.start, self.all_keys - span.stop
                k, v = keys.cut(span).tensors
                yield rows, span, _kernels.checked_call(q[..., rows, :], k, v, own, None, block)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor]:
        output = q.new_zeros(self.shape, dtype=_kernels.statistics_type(q))
        statistics = output.new_zeros(*self.shape[:-1], 2)
        statistics[..., 0] = -torch.inf
        if options.sinks is not None:  # A sink is one more key, with a value of zero.
            sinks = _per_row(options.sinks, statistics)
            statistics[..., 0], statistics[..., 1] = sinks, sinks != -torch.inf
        for _, transfers in self._circulate(k, v):
            for keys in transfers:
                for rows, _, call in self._blocks(q, keys, options):
                    so_far = output[..., rows, :], statistics[..., rows, :]
                    part, its_statistics = (x.new_empty(x.shape) for x in so_far)
                    call.forward(part, None, its_statistics)
                    _merge(*so_far, part, its_statistics)
        return output.to(q.dtype), statistics

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, options: Options, upstream: tuple[Tensor, ...], wants_bias: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Keys take the same route again. Their gradients go straight home, while the next transfer is computed."""
        wide = _kernels.statistics_type(q)
        dq, dk, dv = (torch.zeros_like(x, dtype=wide) for x in (q, k, v))
        dbias = torch.zeros_like(options.bias, dtype=wide) if wants_bias else None
        own = self._own(dk, dv)

        def differentiate(keys: Keys, totals: Keys) -> None:
            for rows, span, call in self._blocks(q, keys, options):
                bias_total = None if dbias is None else dbias[..., span.start : span.stop]
                sums = (dq[..., rows, :], *totals.cut(span).tensors, bias_total)
                terms = tuple(x if x is None else x.new_empty(x.shape) for x in sums)
                output, statistics, output_gradient, lse_gradient = (x[..., rows, :] for x in upstream)
                call.backward(output, statistics, output_gradient, lse_gradient[..., 0], (*terms, None))
                _add(sums, terms)

        requests: list[Any] = []
        returning: list[tuple[Transfer, Keys]] = []

        def collect() -> None:
            _wait(requests)
            for transfer, gradients in returning:
                _add(own[transfer.part].cut(transfer.keys).tensors, gradients.tensors)

        for step, transfers in self._circulate(k, v):
            totals = own if step is None else [self._empty(keys.span, (dk, dv)).zeroed() for keys in transfers]
            for keys, total in zip(transfers, totals, strict=True):
                differentiate(keys, total)
            if step is not None:
                collect()
                returning = [(transfer, self._empty(transfer.keys, (dk, dv))) for transfer in step.lends]
                requests = self._start(list(zip(step.reads, totals, strict=True)), returning, 4)
        collect()
        return dq, dk, dv, dbias


def _wait(requests: list[Any]) -> None:
    for request in requests:
        request.wait()


def _per_row(sinks: Tensor, statistics: Tensor) -> Tensor:
    """The engine lets leading axes of size 1 pass the rank of the result."""
    return sinks.reshape(*sinks.shape[max(sinks.dim() - statistics.dim() + 2, 0) :], 1).to(statistics.dtype)


class RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Any, sinks: Any, options: Options, ring: Ring
    ) -> tuple[Tensor, Tensor]:
        output, statistics = ring.forward(q, k, v, options._replace(bias=bias, sinks=sinks))
        ctx.save_for_backward(q, k, v, output, statistics, bias, sinks)
        ctx.options, ctx.ring = options, ring
        return output, statistics[..., 0] + statistics[..., 1].log()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, output_gradient: Tensor, lse_gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, output, statistics, bias, sinks = ctx.saved_tensors
        upstream = output, statistics, output_gradient, lse_gradient[..., None]
        gradients = ctx.ring.backward(q, k, v, ctx.options._replace(bias=bias), upstream, ctx.needs_input_grad[3])
        dsinks = None
        if ctx.needs_input_grad[4]:
            maximum, total = statistics.unbind(-1)
            logits = _per_row(sinks, statistics)
            weight = torch.where(total == 0, 0, (logits - maximum).exp() / total)
            delta = (output.to(total.dtype) * output_gradient).sum(-1) - lse_gradient
            dsinks = (-weight * delta).sum_to_size(logits.shape).reshape(sinks.shape)
        return (*gradients, dsinks, None, None)

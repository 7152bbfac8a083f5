import os
import random
import re
import signal
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks
from support import error, python, qkv

import headwise
from headwise import distributed

TOLERANCES = {
    torch.float64: (1e-13, 1e-12),
    torch.float32: (5e-6, 2e-5),
    torch.float16: (1e-3, 3e-3),
    torch.bfloat16: (8e-3, 2e-2),
}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pool = Ranks(4, tmp_path_factory.mktemp("ranks") / "store")
    yield pool
    pool.close()


@pytest.fixture(autouse=True)
def _no_rank_dies(request):
    """A rank that crashes gives None, as a check that passes does."""
    pool = request.getfixturevalue("ranks") if "ranks" in request.fixturenames else None
    yield
    assert pool is None or pool.run(4, dist.get_rank) == [0, 1, 2, 3]


def places(draw, length, size, layout):
    """Each rank's tokens, by the layouts' definitions, for slices of any lengths."""
    cuts = [0, *sorted(draw.choice([0, length, *[draw.randint(0, length)] * 6]) for _ in range(size - 1)), length]
    if layout == "contiguous":
        return [list(range(cuts[rank], cuts[rank + 1])) for rank in range(size)]
    counts, tokens = [cuts[rank + 1] - cuts[rank] for rank in range(size)], list(range(length))
    fronts = [[tokens.pop(0) for _ in range((count + 1) // 2)] for count in counts]
    return [
        front + [tokens.pop() for _ in range(count // 2)][::-1] for front, count in zip(fronts, counts, strict=True)
    ]


def random_options(draw, queries, keys, dtype):
    choices = {
        "causal": True,
        "window": (draw.choice([None, 0, 3, 20]), draw.choice([None, 0, 5])),
        "segments": (torch.rand(2, keys) < 0.08).cumsum(1),
        "key_lengths": torch.randint(keys + 1, (2,)),
        "scale": draw.choice([0.0, -0.3, 0.5]),
        "softcap": 2.0,
        "alibi": torch.rand(4) / 10,
        "sinks": torch.randn(4, dtype=dtype),
        "dropout": 0.3,
        "mask": torch.rand(draw.choice([(keys,), (2, 1, 1, keys)])) < 0.7,
        "bias": torch.randn(draw.choice([(4, 1, keys), (2, 1, 1, keys)]), dtype=dtype),
    }
    options = {name: value for name, value in choices.items() if draw.random() < 0.35} | {"seed": 5}
    if queries != keys or draw.random() < 0.2:
        options["offset"] = draw.choice([0, keys - queries, torch.tensor([-3, 9])])
    return options


def compare_with_one_process(group, seed):
    draw, rank, size = random.Random(seed), group.rank(), group.size()
    torch.manual_seed(seed)
    layout, dtype = draw.choice(["contiguous", "zigzag"]), draw.choice([*TOLERANCES, torch.float32])
    keys = draw.choice([5, 37, 64, 150])
    queries = draw.choice([keys, keys, keys, 1, 50])
    inputs = dict(
        zip("qkv", qkv(2, 4, queries, 16, keys=keys, kv_heads=draw.choice([1, 2, 4]), dtype=dtype), strict=True)
    )
    inputs |= random_options(draw, queries, keys, dtype)
    upstream = torch.randn(2, 4, queries, 16, dtype=dtype), torch.randn(2, 4, queries)
    rows = places(draw, queries, size, layout)[rank]
    columns = places(draw, keys, size, layout)[rank]
    cuts = {"q": (..., rows, slice(None)), "k": (..., columns, slice(None)), "v": (..., columns, slice(None))}
    cuts |= {name: (..., columns) for name in ("mask", "bias", "segments") if draw.random() < 0.5}
    learned = [name for name in ("q", "k", "v", "bias", "sinks") if name in inputs]

    def run(function, given, output_gradient, lse_gradient, **more):
        given = given | {name: given[name].detach().requires_grad_() for name in learned}
        output, lse = function(**given, **more, return_lse=True)
        gradients = torch.autograd.grad(
            (output, lse), [given[name] for name in learned], (output_gradient, lse_gradient)
        )
        return {"output": output, "lse": lse.nan_to_num(neginf=-9), **dict(zip(learned, gradients, strict=True))}

    exact = run(headwise.attention, inputs | {name: inputs[name].double() for name in learned}, *upstream)
    own = {name: value[cuts[name]] if name in cuts else value for name, value in inputs.items()}
    ours = run(distributed.attention, own, upstream[0][cuts["q"]], upstream[1][..., rows], group=group, layout=layout)
    assert ours["output"].dtype == dtype
    cuts |= {"output": cuts["q"], "lse": (..., rows)}
    joined = {name: torch.zeros_like(exact[name]) for name in exact}
    for name, total in joined.items():
        total[cuts.get(name, ...)] = ours[name].detach().double()
        dist.all_reduce(total, group=group)
    for name, total in joined.items():
        allowed = TOLERANCES[dtype][name in learned]
        floor = 1 if name in learned else 0.1
        assert (total - exact[name]).norm() <= allowed * max(exact[name].norm(), floor), (name, seed, [*inputs])


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_ranks_give_the_answer_of_one_process(ranks, size):
    for seed in range(int(os.environ.get("HEADWISE_TEST_CASES", 60))):
        ranks.run(size, compare_with_one_process, 1000 * size + seed)


def check_hard_cases(group):
    torch.manual_seed(0)
    q, k, v = whole = qkv(2, 12, 8, grad=True)
    own = [distributed.shard(x, group=group) for x in whole]
    # A bias so large that one log-sum-exp would lose the count of the keys.
    output = distributed.attention(*own, group=group, bias=torch.tensor(torch.finfo().min))
    assert error(output, v.mean(1, keepdim=True).expand_as(output)) < 1e-6
    output.sum().backward()
    assert error(distributed.shard(v.grad, group=group), torch.ones_like(output)) < 1e-6
    assert distributed.attention(own[0] * torch.nan, *own[1:], group=group).isnan().all()
    # Rank 0's generator chooses the seed, as it would alone.
    torch.manual_seed(7 + group.rank())
    dropped = distributed.gather(distributed.attention(*own, group=group, dropout=0.5), group=group)
    torch.manual_seed(7)
    assert error(dropped, headwise.attention(q, k, v, dropout=0.5)) < 1e-6
    with torch.autocast("cpu", torch.bfloat16):
        assert distributed.attention(*own, group=group).dtype == torch.bfloat16


def test_hard_cases(ranks):
    ranks.run(3, check_hard_cases)


def shard_and_gather(group, length, layout):
    whole = torch.arange(length, dtype=torch.int16)[None].expand(2, -1)
    own = distributed.shard(whole, dim=1, group=group, layout=layout)
    assert torch.equal(distributed.gather(own, dim=-1, group=group, layout=layout), whole)
    return own[0].tolist()


def test_layouts(ranks):
    assert ranks.run(2, shard_and_gather, 8, "zigzag") == [[0, 1, 6, 7], [2, 3, 4, 5]]
    assert ranks.run(3, shard_and_gather, 7, "zigzag") == [[0, 1, 6], [2, 5], [3, 4]]
    assert ranks.run(4, shard_and_gather, 2, "contiguous") == [[0], [1], [], []]


def traffic(group, layout, options):
    """How many keys this rank receives, and how many blocks it computes."""
    before = headwise.call_counts()["forward"]
    with mock.patch.object(dist, "P2POp", wraps=dist.P2POp) as operations:
        distributed.attention(*qkv(8, 100, 4, kv_heads=2), group=group, layout=layout, **options)
    received = [call.args[1] for call in operations.call_args_list if call.args[0] is dist.irecv]
    assert all(len(x) == 2 for x in received), "grouped heads were expanded"
    return sum(x.shape[1] for x in received) // 2, headwise.call_counts()["forward"] - before


def test_only_what_is_seen_is_sent_and_computed(ranks):
    assert ranks.run(4, traffic, "contiguous", {}) == [(300, 7)] * 4
    assert ranks.run(4, traffic, "contiguous", {"causal": True}) == [(0, 1), (100, 3), (200, 5), (300, 7)]
    assert ranks.run(4, traffic, "contiguous", {"window": (7, 2)}) == [(2, 2), (9, 3), (9, 3), (7, 2)]
    assert ranks.run(4, traffic, "zigzag", {"window": (7, 0)}) == [(7, 3), (14, 4), (14, 4), (7, 4)]
    assert ranks.run(4, traffic, "contiguous", {"segments": torch.arange(400) // 100}) == [(0, 1)] * 4
    assert [blocks for _, blocks in ranks.run(4, traffic, "zigzag", {"causal": True})] == [15] * 4


def message_of(group, of_all, of_rank_1):
    arguments = dict(zip("qkv", qkv(2, 6, 4), strict=True)) | of_all | (of_rank_1 if group.rank() == 1 else {})
    with pytest.raises((ValueError, TypeError)) as caught:
        distributed.attention(**arguments, group=group)
    return f"{caught.type.__name__}: {caught.value}"


@pytest.mark.parametrize(
    ("of_all", "of_rank_1", "message"),
    [
        ({}, {"causal": True}, "disagree on causal: rank 0 has False, and rank 1 has True"),
        ({}, {"layout": "zigzag"}, "disagree on layout"),
        ({}, {"q": torch.zeros(4, 6, 4)}, "rank 1 has float32 [4, length, 4]"),
        ({}, {"v": torch.zeros(2, 6, 4, requires_grad=True)}, "with a gradient"),
        ({}, {"v": torch.zeros(2, 5, 4)}, "on rank 1, v has length 5"),
        ({}, {"k": None}, "TypeError: on rank 1, k is a NoneType"),
        ({}, {"casual": True}, "TypeError: on rank 1, casual is not an option"),
        ({"key_lengths": 5}, {"key_lengths": 6}, "disagree on key_lengths"),
        ({"dropout": 0.1, "seed": 1}, {"seed": 2}, "disagree on seed"),
        ({"bias": torch.zeros(18)}, {"bias": torch.ones(18)}, "disagree on the values of bias"),
        ({"bias": torch.zeros(18)}, {"bias": torch.zeros(6)}, "bias covers [18, 6, 18] keys"),
        ({"mask": torch.ones(6, 18, dtype=torch.bool)}, {}, "over the keys alone"),
        ({"segments": torch.arange(6)}, {}, "segments falls from 5 to 0 at key 6"),
        ({"key_lengths": 19}, {}, "key_lengths holds 19; expected 0 to 18"),
        ({"causal": True}, {"q": torch.zeros(2, 0, 4)}, "needs an offset when there are 12 queries and 18 keys"),
    ],
)
def test_a_mistake_is_the_same_error_on_every_rank(ranks, of_all, of_rank_1, message):
    (only,) = set(ranks.run(3, message_of, of_all, of_rank_1))
    assert message in only


def peak_bytes(group):
    """Of the tensors that both passes allocate, on a rank's share of one sequence."""
    own = qkv(4, 2048 // group.size(), 32, grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        distributed.attention(*own, group=group, layout="zigzag", causal=True).sum().backward()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(torch.tensor([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max())


def test_memory_falls_as_ranks_are_added(ranks):
    two, three, four = (max(ranks.run(size, peak_bytes)) for size in (2, 3, 4))
    assert max(3 * three, 4 * four) < 1.05 * 2 * two


@pytest.mark.slow
def test_the_example_trains_alike_on_one_rank_and_two():
    def losses(count):
        launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={count}"
        result = python(*launcher, Path(__file__).parents[2] / "examples/long_llama.py", "--length=301", "--steps=5")
        assert result.returncode == 0, result.stderr
        return [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]

    alone = losses(1)
    assert losses(2) == pytest.approx(alone, abs=2e-3)
    assert alone[4] < alone[0] - 0.5


def lose_rank_1(world):
    group = dist.new_group(timeout=timedelta(seconds=5))
    output = distributed.attention(*qkv(2, 50, 4, grad=True), group=group)
    dist.barrier(world)
    if group.rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError):
        output.sum().backward()
    return "raised"


@pytest.mark.slow
def test_when_a_rank_is_killed_the_others_raise(tmp_path):
    pool = Ranks(4, tmp_path / "store")
    try:
        assert pool.run(4, lose_rank_1) == ["raised", None, "raised", "raised"]
    finally:
        pool.close()


def check_dtensors(group):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    torch.manual_seed(0)
    mesh = DeviceMesh.from_group(group, "cpu")
    whole = [*qkv(2, 4, 6, 8, kv_heads=2, grad=True), torch.randn(6, 6, requires_grad=True)]
    plain = {"sinks": torch.randn(4), "key_lengths": [6, 3], "segments": [[0, 0, 1, 1, 1, 1]] * 2, "causal": True}
    for axis, options, stays_split in (
        (0, plain, True),
        (1, plain, True),
        (2, plain, False),
        (0, {"dropout": 0.5, "seed": 3}, False),
    ):
        placements = [Shard(axis)] * 3 + [Replicate()]
        split = [
            distribute_tensor(x.detach(), mesh, [p]).requires_grad_() for x, p in zip(whole, placements, strict=True)
        ]
        output, expected = (headwise.attention(*x[:3], bias=x[3], **options) for x in (split, whole))
        assert output.placements == (Shard(axis) if stays_split else Replicate(),)
        assert error(output.full_tensor(), expected) < 1e-6
        gradients = torch.autograd.grad(output.full_tensor().square().sum(), split)
        for ours, theirs in zip(gradients, torch.autograd.grad(expected.square().sum(), whole), strict=True):
            assert error(ours.full_tensor(), theirs) < 1e-5
    alike = distribute_tensor(torch.ones(2, 1, 30, 4), mesh, [Shard(0)])
    dropped = headwise.attention(alike, alike, alike, dropout=0.5).full_tensor()
    assert not torch.equal(dropped[0], dropped[1])


def test_dtensors_split_by_batch_or_head_stay_split(ranks):
    ranks.run(2, check_dtensors)


def test_under_nccl_the_ranks_agree_on_their_own_devices(monkeypatch):
    from headwise.distributed._agreement import _message_device

    monkeypatch.setattr("torch.distributed.get_backend_config", lambda _: "cuda:nccl")
    monkeypatch.setattr("torch.cuda.current_device", lambda: 1)
    bound, unbound = (SimpleNamespace(bound_device_id=device) for device in (torch.device("cuda:2"), None))
    tensor = SimpleNamespace(is_cuda=True, device=torch.device("cuda:3"))
    cases = ((unbound, tensor), (bound, "a mistake"), (unbound, "a mistake"))
    assert [_message_device(*case).index for case in cases] == [3, 2, 1]

"""The back end against ggml's CPU back end."""

import ctypes
import itertools
from dataclasses import replace

import numpy as np
import pytest
from ggml import ABORTED, FAILED, SUCCESS, AbortCallback, Case, Graph

KINDS = ["f32", "f16", "bf16", "q8_0", "q4_0"]


@pytest.fixture
def ours(ggml):
    backend = ggml.start("Headwise")
    yield backend
    ggml("backend_free", backend)


@pytest.fixture
def cpu(ggml):
    backend = ggml.start("CPU")
    yield backend
    ggml("backend_free", backend)


def plain_case(queries=3, keys=40):
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal((1, heads, rows, 64)) for heads, rows in ((4, queries), (2, keys), (2, keys)))
    return Case(q, k, v, mask=np.zeros((1, 1, queries, keys)))


def random_mask(random, shape):
    """A cache's: unused cells at the end, and perhaps other sequences' cells, a window, or distances."""
    queries, keys = shape[2:]
    distances = np.arange(queries)[:, None] - queries + random.integers(1, keys + 1) - np.arange(keys)
    seen = np.broadcast_to((distances >= 0) & (distances < random.choice([5, 100, keys])), shape)
    if random.random() < 0.4:
        seen = seen & (random.random(shape) < 0.6)
    numbers = [0, -distances / 8, random.standard_normal(shape)][random.choice(3, p=[0.6, 0.2, 0.2])]
    return np.where(seen, numbers, -np.inf)


def random_case(seed, has_kv_rows):
    random = np.random.default_rng(seed)

    def pick(*values):
        return values[random.integers(len(values))]

    k_type, v_type = list(itertools.product(KINDS, KINDS))[seed % 25]
    sizes = (32, 64, 96, 128) if "q" in k_type + v_type else (8, 40, 64, 72, 128)
    sequences, key_heads, group = pick(1, 1, 3), pick(1, 2, 3), pick(1, 2, 3)
    queries, keys, size = pick(1, 1, 2, 7, 33, 70), pick(1, 17, 100, 256), pick(*sizes)
    if queries < 3 and random.random() < 0.3:
        keys = 1700
    is_latent = k_type == v_type and random.random() < 0.3
    if is_latent:
        key_heads, group, size, queries = 1, 8, 576, min(queries, 2)
    is_listed = has_kv_rows and random.random() < 0.3
    stored = (1, key_heads, keys + 30) if is_listed else (sequences, key_heads, keys)
    heads = key_heads * group
    case = Case(
        random.standard_normal((sequences, heads, queries, size)),
        random.standard_normal((*stored, size)),
        512 if is_latent else random.standard_normal((*stored, pick(size, pick(*sizes)))),
        k_type,
        v_type,
        sinks=pick(None, None, random.standard_normal(heads) * 3),
        scale=size**-0.5,
        softcap=pick(0, 0, 2),
        token_major=pick(True, True, False),
    )
    if is_listed or random.random() < 0.85:
        case.mask = random_mask(random, (pick(1, sequences), pick(1, 1, heads), queries, keys))
        case.max_bias = pick(0, 0, 8)
    if is_listed:
        lists = [pick(np.sort, np.copy)(random.permutation(keys + 30)[:keys]) for _ in range(sequences)]
        case.mask = np.broadcast_to(case.mask, (sequences, *case.mask.shape[1:]))
        case.kv_rows = np.where((case.mask == -np.inf).all(axis=(1, 2)), -1, lists)
    return case


def difference(first, second):
    return np.linalg.norm(first - second) / max(np.linalg.norm(second), 1e-30)


@pytest.mark.parametrize("seed", range(300))
def test_it_agrees_with_the_cpu(ggml, ours, cpu, seed):
    case = random_case(seed, ggml.has_kv_rows)
    graph = Graph(ggml, case)
    assert graph.is_taken_by(ours)
    # The CPU rounds q to the type of k, or to 8 bits, and an older one sums float16 values in float16.
    rounding = {"f32": 1e-5, "f16": 2e-3, "bf16": 6e-3, "q8_0": 1.5e-2, "q4_0": 1.5e-2}[case.k_type]
    summing = {"f32": 0, "f16": 1e-3 if ggml.has_kv_rows else 1e-2}.get(case.v_type, 1e-3)
    assert difference(graph.output_on(ours), graph.output_on(cpu)) < rounding + summing


@pytest.mark.parametrize("max_bias", [0, 8])
@pytest.mark.parametrize("queries", [1, 70])
def test_hidden_cells_may_hold_anything_and_visible_ones_count(ggml, ours, queries, max_bias):
    clean = replace(plain_case(queries), max_bias=max_bias, sinks=np.arange(4.0))
    clean.mask[...] = -np.arange(40) / 16
    clean.mask[..., [0, 7, 20, 39]] = -np.inf
    expected = Graph(ggml, clean).output_on(ours)
    clean.k[:, :, [0, 7]] = clean.v[:, :, [7, 39]] = np.nan
    clean.v[:, :, 20] = np.inf
    assert difference(Graph(ggml, clean).output_on(ours), expected) < 1e-3
    clean.v[0, 1, 3, 5] = np.nan
    spoiled = np.zeros(expected.shape, bool)
    spoiled[0, 2:, :, 5] = True
    assert (np.isnan(Graph(ggml, clean).output_on(ours)) == spoiled).all()


def test_the_bits_do_not_depend_on_the_threads(ggml, ours):
    graph = Graph(ggml, replace(plain_case(70, 900), max_bias=8))
    expected = graph.output_on(ours)
    for threads in (1, 5):
        ggml.set(ours, "n_threads", threads)
        assert (graph.output_on(ours) == expected).all()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"k_type": "q5_0"}, "a cache that is not"),
        ({"mask": np.zeros((1, 2, 3, 40))}, "a mask that some heads"),
        ({"v": np.zeros((1, 2, 40, 1056))}, "a head size over"),
        ({"scale": np.inf}, "a scale"),
    ],
)
def test_it_declines_aloud(ggml, ours, capfd, change, reason):
    graph = Graph(ggml, replace(plain_case(), **change))
    assert not graph.is_taken_by(ours)
    assert f"ggml keeps attention with {reason}" in capfd.readouterr().err
    assert graph.compute(ours) == FAILED


def test_it_declines_memory_that_is_not_the_hosts(ggml, ours):
    elsewhere = ctypes.create_string_buffer(1024)  # A buffer type with no `is_host`, as a GPU's.
    assert not ggml("backend_supports_buft", ours, elsewhere, result=ctypes.c_bool)
    assert ggml("backend_supports_buft", ours, ggml("backend_cpu_buffer_type"), result=ctypes.c_bool)


def test_it_stops_when_the_host_aborts(ggml, ours):
    answers = []
    callback = AbortCallback(lambda _: answers.pop(0))
    ggml.set(ours, "abort_callback", callback, None)
    answers += [False, True]
    assert [Graph(ggml, plain_case()).compute(ours) for _ in range(2)] == [SUCCESS, ABORTED]
    answers += [False, True]  # The second question comes from within a long operation.
    long = Case(np.zeros((1, 8, 8192, 64)), *np.zeros((2, 1, 1, 32768, 64)))
    assert Graph(ggml, long).compute(ours) == ABORTED
    assert not answers


def test_the_scheduler_gives_it_attention_except_in_the_probe_of_a_new_context(ggml, cpu):
    ours = ggml("backend_init_by_name", b"Headwise", None)
    ggml.set(ours, "abort_callback", AbortCallback(), None)
    scheduler = ggml("backend_sched_new", (ctypes.c_void_p * 2)(ours, cpu), None, 2, 2048, 0, 1)

    def device_of_attention():
        graph = Graph(ggml, plain_case(1))
        ggml("backend_sched_reset", scheduler)
        ggml("backend_sched_split_graph", scheduler, graph.whole)
        return ggml.name_of(ggml("backend_sched_get_tensor_backend", scheduler, graph.node))

    assert device_of_attention() == "CPU"
    ggml("backend_sched_synchronize", scheduler)
    assert device_of_attention() == "Headwise"
    ggml.set(ours, "abort_callback", AbortCallback(), None)
    assert device_of_attention() == "Headwise"
    ggml("backend_sched_free", scheduler)
    ggml("backend_free", ours)


def test_it_leaves_pipelining_over_several_gpus_on(ggml, ours):
    """llama.cpp asks each device but the CPU for `async` and `events`, and its scheduler then asks for an event."""
    device, properties = ggml("backend_get_device", ours), (ctypes.c_uint8 * 128)()
    ggml("backend_dev_get_props", device, properties)
    is_async, has_host_buffer, _, has_events = properties[48:52]
    assert (is_async, has_host_buffer, has_events) == (1, 0, 1)
    assert ggml("backend_event_new", device) is None

"""Memory, signals, threads and imports, most in a process of their own."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import qkv, run_script

import headwise

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@linux_only
def test_a_long_causal_call_needs_little_memory_and_stops_at_ctrl_c():
    printed = run_script("""
        import numpy as np, headwise
        q = np.random.default_rng(0).standard_normal((1, 8, 65536, 64), np.float32)
        headwise.set_num_threads(2)
        print(peak_mb(lambda: print(seconds_to_stop(lambda: headwise.attention(q, q, q, causal=True), 6))))
    """)
    delay, megabytes = map(float, printed.split())
    assert delay < 1
    assert megabytes < 64  # The part of the output that was written is in this too.


@pytest.mark.slow
@linux_only
def test_long_training_with_a_mask_and_dropout_needs_little_memory():
    printed = run_script("""
        import torch, headwise
        def step(length):
            q, k, v, upstream = torch.randn(4, 1, 8, length, 64).unbind()
            inputs = [x.requires_grad_() for x in (q, k, v)]
            mask = torch.arange(length) % 2048 < 256
            forward = lambda: headwise.attention(*inputs, mask=mask, dropout=0.1)
            return peak_mb(lambda: torch.autograd.grad(forward(), inputs, upstream))
        step(64)
        print(step(16384) - 4 * 32)
    """)
    assert float(printed) < 128


def test_bits_are_the_same_on_1_2_and_7_threads():
    printed = run_script("""
        import hashlib, torch, headwise
        shapes = [(2, 4, 500, 32), (2, 1, 900, 32), (2, 1, 900, 32), (500, 900), (4,)]
        inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
        options = dict(bias=inputs[3], sinks=inputs[4], causal=True, offset=400, dropout=0.1, seed=3)
        for choose in (torch.set_num_threads, headwise.set_num_threads):
            for threads in (1, 2, 7):
                choose(threads)
                output = headwise.attention(*inputs[:3], **options)
                results = [output.detach(), *torch.autograd.grad(output, inputs, output.detach())]
                print(hashlib.sha1(b"".join(x.numpy().tobytes() for x in results)).hexdigest())
    """)
    assert len(printed.split()) == 6
    assert len(set(printed.split())) == 1


def test_a_forked_child_can_go_on_working():
    printed = run_script("""
        import os, numpy as np, torch, headwise
        q = np.random.default_rng(0).standard_normal((8, 256, 64), np.float32)
        run = lambda: [np.asarray(headwise.attention(x, x, x)) for x in (q, torch.from_numpy(q))]
        expected = run()
        if os.fork() == 0:
            os._exit(0 if np.array_equal(run(), expected) else 1)
        print(os.wait()[1])
    """)
    assert printed == "0"


def test_calls_from_several_threads_agree():
    inputs = qkv(4, 200, 32)
    expected = headwise.attention(*inputs)
    with ThreadPoolExecutor(6) as pool:
        outputs = pool.map(
            lambda index: headwise.attention(*(x.numpy() if index % 2 else x for x in inputs)), range(60)
        )
        assert all(np.array_equal(output, expected) for output in outputs)


def test_importing_headwise_imports_no_framework():
    printed = run_script("""
        import sys, headwise, headwise.cli
        print(sorted({"torch", "transformers", "keras", "matplotlib", "onnx"} & set(sys.modules)))
    """)
    assert printed == "[]"


def test_the_first_call_may_be_a_compiled_one():
    printed = run_script("""
        import torch, headwise
        q = torch.randn(2, 9, 8)
        attend = lambda x: headwise.attention(x, x, x, causal=True)
        print(torch.equal(torch.compile(attend, fullgraph=True, backend="aot_eager")(q), attend(q)))
    """)
    assert printed == "True"

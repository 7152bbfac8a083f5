import os
import shutil
import subprocess
import sys
import textwrap

import pytest
import torch


def error(actual, expected):
    actual, expected = (torch.as_tensor(x).detach().double() for x in (actual, expected))
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def qkv(*shape, keys=None, kv_heads=None, dtype=torch.float32, grad=False):
    *batch, heads, length, size = shape
    shared = (*batch, kv_heads or heads, keys or length, size)
    return [torch.randn(s, dtype=dtype, requires_grad=grad) for s in (shape, shared, shared)]


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=280,
        env=os.environ | environment,
    )


def run_script(code, **environment):
    """What `code` prints in a new process, where `peak_mb(f)` is the memory that f() adds at its peak.

    `seconds_to_stop(f, after)` interrupts f() as Ctrl-C does, and gives the time that it then takes to stop. Both times
    are the processor time of all the process's threads, which other programs' load does not change.
    """
    prelude = """
        import re, pathlib, signal, time
        def seconds_to_stop(function, after):
            signal.signal(signal.SIGPROF, signal.default_int_handler)
            due = time.process_time() + after
            signal.setitimer(signal.ITIMER_PROF, after)
            try:
                function()
            except KeyboardInterrupt:
                return time.process_time() - due
            raise AssertionError("the call ended before it was interrupted")
        def peak_mb(function):
            status = pathlib.Path("/proc/self/status")
            read = lambda field: int(re.findall(field + r":\\s*(\\d+)", status.read_text())[0])
            pathlib.Path("/proc/self/clear_refs").write_text("5")
            before = read("VmRSS")
            function()
            return (read("VmHWM") - before) / 1024
    """
    result = python("-c", textwrap.dedent(prelude) + textwrap.dedent(code), **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def require_program(*names):
    """The path of a system program. CI must have it, and elsewhere the test says that it was skipped."""
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        (pytest.fail if os.environ.get("HEADWISE_REQUIRE_PROGRAMS") else pytest.skip)(f"{names[0]} is not installed")
    return path

"""`headwise.profile`, and `headwise exec`."""

import io
import sys

import pytest
import torch
from support import python, qkv
from torch.nn.functional import scaled_dot_product_attention

import headwise
import headwise.onnxruntime
import headwise.torch


@pytest.mark.usefixtures("fresh_warnings")
def test_the_report(capsys, calls):
    mask = (torch.arange(64) < torch.tensor([[64], [16]]))[:, None, None]
    padded, grouped, wide = qkv(2, 4, 64, 32), qkv(1, 8, 128, 32, kv_heads=2, grad=True), qkv(1, 1, 2, 1100)
    generator = torch.get_rng_state()
    with pytest.warns(headwise.FallbackWarning), headwise.profile() as found:
        for _ in range(3):
            scaled_dot_product_attention(*padded, mask)
        headwise.attention(*grouped, causal=True).sum().backward()
        scaled_dot_product_attention(*wide)
    assert torch.equal(generator, torch.get_rng_state())
    assert {x.shape: (x.kind, x.calls, x.backward_calls) for x in found.shapes} == {
        "2,4,64,32": ("float32, mask", 3, 0),
        "1,8/2,128,32": ("float32, causal", 1, 1),
    }
    assert all(x.speedup > 0 for x in found.shapes)
    assert 0 < found.attention_share < 1
    assert found.padding_share == pytest.approx(3 * 48 / (3 * 128 + 128))
    [(reason, count)] = found.fallbacks.items()
    assert count == 1
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("Attention took", "1,8/2,128,32", reason, "Padding was 28%", "unpad"))
    calls()
    scaled_dot_product_attention(*padded)
    assert calls() == (0, 0, 0)


def test_calls_that_pytorch_lacks_are_listed_and_an_error_is_kept():
    text, x = io.StringIO(), torch.randn(40, 2, 8)
    with pytest.raises(KeyError), headwise.profile(text) as found:
        headwise.varlen_attention(x, x, x, [0, 10, 40])
        headwise.attention(x, x, x, softcap=2.0)
        headwise.attention_weights(x, x)
        raise KeyError
    assert sorted(x.kind for x in found.shapes) == ["float32, ragged", "float32, softcap", "float32, weights"]
    assert {x.speedup for x in found.shapes} == {None}
    assert "Nothing fell back" in text.getvalue()


def test_a_block_without_attention(capsys):
    with headwise.profile():
        pass
    assert "No attention ran" in capsys.readouterr().out


PROGRAM = """
import sys, torch, headwise, sibling
x = torch.randn(2, 4, 64, 32)
torch.nn.functional.scaled_dot_product_attention(x, x, x)
print(__name__, sys.argv[1:], headwise.call_counts()["forward"])
sys.exit(7)
"""


def test_exec_keeps_the_arguments_and_the_status(tmp_path):
    (tmp_path / "job.py").write_text(PROGRAM)
    (tmp_path / "sibling.py").touch()
    arguments = ["--help", "-m", "a b", "--", "--profile"]
    result = python("-m", "headwise", "exec", "--profile", tmp_path / "job.py", *arguments)
    assert (result.returncode, result.stdout) == (7, f"__main__ {arguments} 1\n")
    assert "2,4,64,32" in result.stderr


@pytest.fixture
def _process_restored(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    yield
    headwise.torch.disable()
    headwise.onnxruntime.disable()


@pytest.mark.usefixtures("_process_restored")
def test_exec_a_module_a_failing_script_and_none(cli, tmp_path):
    (tmp_path / "my_job.py").write_text("import sys\nprint(__name__, sys.argv[1:])")
    assert cli("exec", "-m", "my_job", "-x").out == "__main__ ['-x']\n"
    (tmp_path / "bad.py").write_text("raise ValueError('mine')")
    printed = cli("exec", "bad.py", status=1).err
    assert printed.startswith('Traceback (most recent call last):\n  File "bad.py"')
    assert printed.endswith("ValueError: mine\n")
    assert "no script absent.py" in cli("exec", "absent.py", status=2).err
    for program in ("python", "python3.11", sys.executable):
        assert "leave out" in cli("exec", program, "my_job.py", status=2).err
    assert "no module absent" in cli("exec", "-m", "absent", status=2).err

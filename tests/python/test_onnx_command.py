"""`headwise onnx`: what it checks, and which files it writes."""

import signal
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_support import TOKENS, Graph, assert_same, difference_in, encoder, in_hub_cache, saved

from headwise.onnxruntime import InferenceSession
from headwise.onnxruntime._rewrite import rewrite


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_it_checks_its_result_and_copies_external_weights_beside_it(cli, tmp_path):
    source = in_hub_cache(encoder(), tmp_path / "hub")
    printed = cli("onnx", source, "-o", "fast.onnx").out
    assert "Rewrote 1 of 1 attention blocks." in printed
    assert 0 < float(printed.split("at most ")[1][:7]) < 1e-5
    assert printed.count(" MB") == 2
    assert names_in(tmp_path) == ["fast.onnx", "fast.onnx.data", "hub"]
    (tmp_path / "hub/blobs/1").unlink()
    assert_same(encoder(), onnx.load("fast.onnx"), TOKENS, calls=1)
    assert "1 ran on Headwise already" in cli("onnx", "fast.onnx", "-o", "again.onnx", "--no-check").out
    assert InferenceSession("again.onnx").run(None, TOKENS)[0].shape == (2, 40, 32)
    assert "keeps weights in" in cli("onnx", source, "-o", "other.onnx", status=2).err


def test_it_never_replaces_an_input(cli, tmp_path):
    source = saved(encoder(), tmp_path / "a.onnx", "b.onnx.data")
    Path("link.onnx").symlink_to(source)
    for name in ("in.npz", "c.onnx.data"):
        with Path(name).open("wb") as file:
            np.savez(file, **TOKENS)
    for output in ("a.onnx", "link.onnx", "b.onnx.data", "b.onnx", "in.npz"):
        assert "also an input" in cli("onnx", source, "-o", output, "--inputs", "in.npz", "--force", status=2).err
    assert "also an input" in cli("onnx", source, "-o", "c.onnx", "--inputs", "c.onnx.data", "--force", status=2).err


def test_it_replaces_weights_only_if_it_wrote_them_and_keeps_them_private(cli, tmp_path):
    command = ("onnx", saved(encoder(), tmp_path / "a.onnx", "weights"), "--no-check", "-o")
    Path("weights").chmod(0o600)
    cli(*command, "fast.onnx")
    assert {Path(name).stat().st_mode & 0o777 for name in ("fast.onnx", "fast.onnx.data")} == {0o600}
    Path("weights").chmod(0o644)
    cli(*command, "fast.onnx")
    Path("fast.onnx.data").write_text("mine")
    assert "--force" in cli(*command, "fast.onnx", status=2).err
    assert Path("fast.onnx.data").read_text() == "mine"
    cli(*command, "fast.onnx", "--force")
    assert Path("fast.onnx.data").stat().st_mode & 0o777 == 0o600
    assert_same(encoder(), onnx.load("fast.onnx"), TOKENS, calls=1)


def test_termination_while_it_writes_leaves_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("headwise.onnxruntime._files.copy_weights", lambda *_: signal.raise_signal(signal.SIGTERM))
    cli("onnx", saved(encoder(), tmp_path / "a.onnx", "weights"), "-o", "fast.onnx", "--no-check", status=143)
    assert names_in(tmp_path) == ["a.onnx", "weights"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def attend(g, filler):
    """The rewriter takes -1e4 for hiding. That is wrong on the first query of `inputs`, whose scores are lower."""
    scores = g.MatMul("q", g.Transpose("k", perm=[0, 2, 1]))
    return g.MatMul(g.Softmax(g.Where(np.arange(8) < 6, scores, filler)), "v")


def inputs(g):
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 8, 4), np.float32)
    q[..., 0], k[..., 0] = 0, 100
    q[0, 0, 0] = -200
    for name, numbers in zip("qkv", (q, k, v), strict=True):
        g.input(name, numbers)
    return g


def in_branch(g, filler, is_taken=True):
    branch, other = Graph(prefix="a"), Graph(prefix="b")
    bodies = {"then_branch": branch.body(attend(branch, filler)), "else_branch": other.body(other.Identity("v"))}
    return g.If(g.input("choice", is_taken), **bodies)


def in_loop(g, filler, turns=2):
    body = Graph(prefix="a")
    body.input("turn", np.int64(0)), body.input("going", True), body.input("state", g.feeds["v"])
    going = helper.make_tensor_value_info(body.Identity("going"), TensorProto.BOOL, [])
    return g.Loop(g.input("turns", np.int64(turns)), True, "v", body=body.body(going, attend(body, filler)))


def in_function(g, filler):
    inner = Graph(prefix="a")
    output = attend(inner, filler)
    g.functions = [
        helper.make_function("local", "F", list("qkv"), [output], inner.nodes, [helper.make_opsetid("", 18)])
    ]
    return g.F("q", "k", "v", domain="local")


def write(g, *outputs):
    model = g.model(*outputs)
    model.functions.extend(vars(g).get("functions", ()))
    model.opset_import.append(helper.make_opsetid("local", 1))
    np.savez("in.npz", **g.feeds)
    return "onnx", saved(model, Path("a.onnx")), "-o", "fast.onnx", "--inputs", "in.npz"


PLACES = {
    "main graph": attend,
    "If": in_branch,
    "the branch not taken": lambda g, filler: in_branch(g, filler, is_taken=False),
    "Loop": in_loop,
    "function": in_function,
}


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("place", PLACES)
def test_each_block_is_checked_wherever_it_lies_though_the_outputs_hide_it(place, cli):
    g = inputs(Graph())
    assert "a block differs" in cli(*write(g, g.Mul(PLACES[place](g, -1e4), 0.0)), status=1).err
    assert not Path("fast.onnx").exists()
    g = inputs(Graph())
    assert "Rewrote 1 of 1" in cli(*write(g, PLACES[place](g, -np.inf))).out


@pytest.mark.usefixtures("in_process")
def test_a_block_that_cannot_be_reached_is_left(cli):
    g = inputs(Graph())
    printed = cli(*write(g, in_loop(g, -1e4, turns=0), attend(g, -np.inf))).out
    assert "Rewrote 1 of 2" in printed
    assert "never reach it" in printed
    given = g.feeds | {"turns": np.array(1), "k": g.feeds["k"] / 100}
    assert_same(onnx.load("a.onnx"), onnx.load("fast.onnx"), given, calls=1)


def quantized(layers):
    """Rounding to 8 bits between the layers makes it as sensitive as a real one."""
    g, random = Graph(23), np.random.default_rng(0)
    x = g.input("x", random.standard_normal((8, 64, 32)))
    for _ in range(layers):
        q, k, v = (g.MatMul(x, random.standard_normal((32, 32), np.float32) / 6) for _ in "qkv")
        x = g.Add(x, g.MatMul(g.Softmax(g.MatMul(g.Div(q, 4.0), g.Transpose(k, perm=[0, 2, 1]))), v))
        x = g.DequantizeLinear(*g.DynamicQuantizeLinear(x, outputs=3))
    return write(g, x)


@pytest.mark.usefixtures("in_process")
def test_a_quantized_model_may_move_as_far_as_rounding_noise_moves_it(cli):
    printed = cli(*quantized(layers=10)).out
    assert difference_in(printed) > 1e-3
    assert "rounding noise" in printed


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_result_whose_outputs_differ_is_not_written(is_quantized, cli, tmp_path, monkeypatch):
    """The fault is in the result alone, so the blocks' check cannot see it."""

    def spoil(model, *arguments, **settings):
        report = rewrite(model, *arguments, **settings)
        next(node for node in model.graph if node.op_type == "Div").op_type = "Mul"
        return report

    monkeypatch.setattr("headwise.onnxruntime._rewrite.rewrite", spoil)
    g = inputs(Graph())
    output = g.Div(attend(g, -np.inf), 1.02)
    command = write(g, g.DequantizeLinear(*g.DynamicQuantizeLinear(output, outputs=3)) if is_quantized else output)
    Path("fast.onnx").write_text("earlier")
    assert "it differs from the original by 4.0e-02" in cli(*command, status=1).err
    assert names_in(tmp_path) == ["a.onnx", "fast.onnx", "in.npz"]
    assert Path("fast.onnx").read_text() == "earlier"


@pytest.mark.usefixtures("in_process")
def test_bad_files_name_their_cause(cli, tmp_path):
    whole = encoder().SerializeToString()
    for content in (b"", whole[: len(whole) // 2], b"version https://git-lfs.github.com/spec/v1\n"):
        Path("bad.onnx").write_bytes(content)
        assert "bad.onnx is not an ONNX model" in cli("onnx", "bad.onnx", "-o", "fast.onnx", status=2).err
    source = saved(encoder(), tmp_path / "a.onnx")
    assert "not an .npz" in cli("onnx", source, "-o", "fast.onnx", "--inputs", "bad.onnx", status=2).err
    np.savez("wrong", words=np.ones(3))
    assert "--no-check" in cli("onnx", source, "-o", "fast.onnx", "--inputs", "wrong.npz", status=2).err
    assert not Path("fast.onnx").exists()

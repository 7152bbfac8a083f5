"""With `unpad`, real tokens get the stock result, and a graph that may read its padding keeps it."""

import functools
import io

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper
from onnx_exports import export, feeds
from onnx_support import LOWEST, Graph, assert_same, options, overview, run, shapes_in
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.optimizer import optimize_model
from support import python

import headwise
from headwise.onnxruntime import InferenceSession, convert, disable, enable, library_path

pytestmark = pytest.mark.usefixtures("fresh_warnings")
LENGTH = 90
#: None, on the right, on the left, in holes, everywhere, and on both sides of one token.
MASK = np.ones((6, LENGTH), np.int64)
MASK[1, 70:] = MASK[2, :23] = MASK[3, np.random.default_rng(0).random(LENGTH) < 0.6] = MASK[4] = 0
MASK[5] = np.arange(LENGTH) == 7
exported = functools.cache(export)


def batch(mask):
    return {"input_ids": np.random.default_rng(1).integers(3, 50, mask.shape), "attention_mask": mask}


def variant(model, steps, folder):
    path = folder / "model.onnx"
    onnx.save(model, path)
    for step in steps:
        if step == "fused":
            optimize_model(str(path), "bert", 4, 32, opt_level=0).save_model_to_file(str(path))
        elif step == "quantized":
            # Without VNNI, ONNX Runtime's sums saturate on weights of all 8 bits, which would drown the rounding.
            quantize_dynamic(path, path, reduce_range=True, extra_options={"DefaultTensorType": TensorProto.FLOAT})
        elif step == "q4":
            from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

            (quantizer := MatMulNBitsQuantizer(onnx.load(path), block_size=16)).process()
            onnx.save(quantizer.model.model, path)
        else:
            onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), path)
    return onnx.load(path)


def run_own(model, given):
    """The optimizer turns the inputs into int32."""
    kinds = {x.name: helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type) for x in model.graph.input}
    return run(model, {name: feed.astype(kinds[name]) for name, feed in given.items()})[0]


@pytest.mark.parametrize("steps", ["", "fused", "float16", "q4 float16", "quantized", "fused quantized"])
@pytest.mark.parametrize("name", ["BERT", "MPNet", "ModernBERT"])
def test_real_tokens_get_the_stock_result(name, steps, tmp_path):
    source = exported(name, "eager", dynamo=False)
    model = variant(source, steps.split(), tmp_path)
    fast, feeds = convert(model, unpad=True), batch(MASK)
    ours, stock = run_own(fast, feeds), run_own(model, feeds)
    assert not ours[1, 70:].any() and not ours[4].any()
    if "quantized" in steps:
        exact = run_own(variant(source, steps.split()[:-1], tmp_path), feeds)[MASK > 0]
        assert np.linalg.norm(ours[MASK > 0] - exact) < 1.1 * np.linalg.norm(stock[MASK > 0] - exact)
    else:
        np.testing.assert_allclose(ours[MASK > 0], stock[MASK > 0], atol=2e-2 if "float16" in steps else 5e-5)


@pytest.mark.pretrained
@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("name", ["BERT", "ModernBERT"])
def test_the_newer_exporter(name, implementation, tmp_path):
    model = export(name, implementation, dynamo=True)
    for own, tolerance in ((model, 5e-5), (variant(model, ["float16"], tmp_path), 2e-2)):
        ours, stock = (run_own(x, batch(MASK)) for x in (convert(own, unpad=True), own))
        np.testing.assert_allclose(ours, stock * MASK[..., None], atol=tolerance)


@pytest.mark.pretrained
def test_the_published_quantized_minilm_is_as_close_to_the_float_one_as_stock_is():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    name = "Xenova/all-MiniLM-L6-v2"
    exact, quantized = (hf_hub_download(name, f"onnx/{file}.onnx") for file in ("model", "model_quantized"))
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    texts = tokenizer.encode_batch(["The keeper climbed the stairs.", "Rates rose again this quarter. " * 5, "Why?"])
    mask = np.array([text.attention_mask for text in texts])
    feeds = {"input_ids": np.array([text.ids for text in texts]), "attention_mask": mask, "token_type_ids": 0 * mask}
    sessions = (*map(onnxruntime.InferenceSession, (exact, quantized)), InferenceSession(quantized, unpad=True))
    expected, stock, ours = (session.run(None, feeds)[0][mask > 0] for session in sessions)
    assert np.linalg.norm(ours - expected) < 1.05 * np.linalg.norm(stock - expected)


@pytest.fixture(scope="module")
def modernbert():
    model = exported("ModernBERT", "eager", dynamo=False).SerializeToString()
    return InferenceSession(model, options(), unpad=True), onnxruntime.InferenceSession(model, options())


@settings(max_examples=30)
@given(st.integers(1, 5), st.integers(1, 150), st.sampled_from([0, 0.05, 0.5, 0.95, 1]))
def test_any_mask(modernbert, rows, length, share):
    mask = np.int64(np.random.default_rng(length).random((rows, length)) < share)
    ours, stock = (session.run(None, batch(mask))[0] for session in modernbert)
    np.testing.assert_allclose(ours[mask > 0], stock[mask > 0], atol=5e-5)
    assert overview(modernbert[0])[0][0] == overview(modernbert[1])[0][0]


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("steps", ["", "quantized", "q4 float16"])
def test_the_command(steps, cli, tmp_path):
    variant(exported("BERT", "eager", dynamo=False), steps.split(), tmp_path)
    assert "It does no work on padding." in cli("onnx", "model.onnx", "-o", "fast.onnx", "--unpad").out
    assert headwise.status(InferenceSession("fast.onnx")).unpadded


@pytest.mark.usefixtures("in_process")
def test_the_command_says_why_the_padding_stays(cli):
    encoder = Encoder()
    onnx.save(encoder.g.model(encoder.g.ReduceMean(encoder.x, [1])), "model.onnx")
    assert "keeps its padding, since one of its ReduceMean" in cli("onnx", "model.onnx", "-o", "b.onnx", "--unpad").out


def test_a_profile_sees_sessions_and_their_padding():
    encoder, text = Encoder(), io.StringIO()
    model = encoder.g.model(encoder.x).SerializeToString()
    unpadded = InferenceSession(model, unpad=True)
    with headwise.profile(text) as found:
        for session in (unpadded, unpadded, onnxruntime.InferenceSession(model)):
            session.run(None, encoder.g.feeds)
    unpadded.run(None, encoder.g.feeds)
    calls = {(x.shape, x.kind): x.calls for x in found.shapes}
    assert calls == {("6,2,90,4", "ONNX Runtime, unpadded"): 2, ("6,2,90,4", "ONNX Runtime"): 1}
    assert found.padding_share == pytest.approx((MASK == 0).mean())
    assert "skipped 67% of it" in text.getvalue()
    assert 0 < found.attention_share < 1 and "--unpad" in text.getvalue()
    assert not headwise.status(onnxruntime.InferenceSession(model)).served


PROGRAM = """
import headwise, numpy
from onnxruntime import InferenceSession
session, ones = InferenceSession("model.onnx"), numpy.ones((1, 4), numpy.int64)
session.run(None, {"input_ids": ones, "attention_mask": ones})
print(headwise.status(session))
"""


def test_exec_needs_no_pytorch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encoder = Encoder()
    onnx.save(encoder.g.model(encoder.x), "model.onnx")
    (tmp_path / "job.py").write_text(PROGRAM)
    without_torch = "import sys; sys.modules['torch'] = None; import headwise.cli; headwise.cli.main()"
    result = python("-c", without_torch, "exec", "--unpad", "--profile", "job.py")
    assert result.stdout == "Attention runs on Headwise. Padding is skipped.\n", result.stderr
    assert "1,2,4,4" in result.stderr


def test_status(modernbert):
    ours, stock = map(headwise.status, modernbert)
    assert (ours.served, ours.unpadded, ours.with_host, stock.served) == (True, True, {}, False)
    encoder = Encoder()
    with pytest.warns(headwise.FallbackWarning):
        session = InferenceSession(encoder.g.model(encoder.g.ReduceMean(encoder.x, [1])), unpad=True)
    found = headwise.status(session)
    assert (found.served, found.unpadded, list(found.with_host)) == (True, False, ["padding"])
    assert "ReduceMean" in str(found)


def test_only_the_result_has_the_padded_size_and_a_converted_model_converts_again():
    fast = convert(exported("ModernBERT", "eager", dynamo=False), unpad=True)
    padded = [
        shape for shape in shapes_in(fast, batch(MASK)) if np.prod(shape) >= MASK.size * 32 and len(MASK) in shape
    ]
    assert padded == [(*MASK.shape, 32)]
    assert len(convert(fast, unpad=True).graph.node) == len(fast.graph.node)


class Encoder:
    """One block, whose parts a test replaces."""

    def __init__(self, sizes=("batch", "length"), hidden=LOWEST, between=None, rows=None):
        self.g = g = Graph()
        self.random = np.random.default_rng(0)
        tokens, self.mask = (g.input(name, feed[:rows], sizes) for name, feed in batch(MASK).items())
        self.weights = g.Cast(g.unsqueeze(self.mask, 2), to=TensorProto.FLOAT)
        self.bias = hidden and g.Where(g.Cast(g.unsqueeze(self.mask, 1, 2), to=TensorProto.BOOL), 0.0, hidden)
        x = self.block(g.Gather(self.normal(50, 8), tokens))
        self.x = self.block(between(self, x)) if between else x

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32) / 2

    def block(self, x):
        g = self.g
        q, k, v = (
            g.Transpose(g.Reshape(g.MatMul(x, self.normal(8, 8)), [0, 0, 2, 4]), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = g.Add(g.MatMul(q, k), self.bias) if self.bias else g.MatMul(q, k)
        return g.Add(x, g.Reshape(g.Transpose(g.MatMul(g.Softmax(scores), v), perm=[0, 2, 1, 3]), [0, 0, -1]))

    def results(self, output):
        model = self.g.model(output)
        self.fast = convert(model, unpad=True)
        return run(self.fast, self.g.feeds)[0], run(model, self.g.feeds)[0]


HEADS = {
    "first token": lambda e: e.g.Gather(e.x, 0, axis=1),
    "last token": lambda e: e.g.Slice(e.x, [-1], [1 << 62], [1]),
    "first two": lambda e: e.g.Slice(e.x, [0], [2], [-2]),
    "masked sum": lambda e: e.g.ReduceSum(e.g.Mul(e.x, e.g.Expand(e.weights, e.g.Shape(e.x))), [1]),
    "masked maximum": lambda e: e.g.ReduceMax(e.g.Mul(e.weights, e.g.Relu(e.x)), [1]),
}


@pytest.mark.parametrize("hidden", [LOWEST, -1e4])
@pytest.mark.parametrize("head", HEADS)
def test_a_pooling_head_reads_what_it_did_even_if_that_is_padding(head, hidden):
    encoder = Encoder(hidden=hidden)
    np.testing.assert_allclose(*encoder.results(HEADS[head](encoder)), atol=1e-3, rtol=1e-3)
    assert "KeptTokens" in [node.op_type for node in encoder.fast.graph.node]


@pytest.mark.parametrize("rows", [1, len(MASK)])
def test_fixed_sizes(rows):
    encoder = Encoder([rows, LENGTH], rows=rows)
    encoder.g.feeds["attention_mask"] = mask = MASK[-rows:]
    ours, stock = encoder.results(encoder.x)
    np.testing.assert_allclose(ours, stock * mask[..., None], atol=1e-5)


def test_no_answer_lies_in_the_padding():
    encoder = Encoder()
    logits = encoder.g.Gather(encoder.x, 0, axis=2)
    encoder.g.nodes.append(helper.make_node("Identity", [logits], ["start_logits"]))
    ours, stock = encoder.results("start_logits")
    np.testing.assert_allclose(ours, np.where(MASK, stock, -1e4), atol=1e-5)


MASKINGS = {
    "filled": lambda e, x: e.g.Where(e.g.Equal(e.weights, 0.0), -1e4, x),
    "added": lambda e, x: e.g.Add(x, e.g.Mul(e.g.Sub(e.weights, 1.0), 1e4)),
    "by the tokens": lambda e, x: e.g.Where(e.g.unsqueeze(e.g.Equal("input_ids", 0), 2), -1e4, x),
    "and summed": lambda e, x: e.g.Add(e.g.Gather(MASKINGS["filled"](e, x), 0, axis=2), e.g.Gather(x, 1, axis=2)),
    "and projected": lambda e, x: e.g.Add(e.g.MatMul(e.g.Mul(x, e.weights), e.normal(8, 2)), 1.0),
}


@pytest.mark.parametrize("masking", MASKINGS)
def test_a_graphs_own_masking_of_its_result_stays(masking):
    encoder = Encoder(between=lambda _, x: x)
    encoder.g.feeds["input_ids"] *= MASK
    ours, stock = encoder.results(MASKINGS[masking](encoder, encoder.x))
    np.testing.assert_allclose(ours[MASK > 0], stock[MASK > 0], atol=1e-4)
    # Where the mask is added, the stock result has the padding's own logit beside the −10,000.
    np.testing.assert_allclose(ours[MASK == 0], stock[MASK == 0], rtol=1e-2)
    assert "KeptTokens" in [node.op_type for node in encoder.fast.graph.node]


def test_a_masked_result_that_is_quantized_keeps_the_padding():
    encoder = Encoder()
    quantized = encoder.g.DynamicQuantizeLinear(encoder.g.Add(encoder.x, encoder.weights), outputs=3)
    with pytest.warns(headwise.FallbackWarning, match="quantizes what"):
        np.testing.assert_allclose(*encoder.results(encoder.g.DequantizeLinear(*quantized)), atol=0.1)


def test_each_model_that_keeps_its_padding_is_warned_of_once():
    encoders = [(Encoder(), axis) for axis in (0, 1, 1)]
    models = [e.g.model(e.g.ReduceMean(e.x, [axis])) for e, axis in encoders]
    for opens in (InferenceSession, convert):
        with pytest.warns(headwise.FallbackWarning, match="^Headwise cannot skip the padding in") as caught:
            for model in models:
                opens(model, unpad=True)
        assert len(caught) == 2


def test_the_status_of_a_converted_model_in_a_stock_session():
    encoder, own = Encoder(), options()
    own.register_custom_ops_library(library_path())
    for unpad in (False, True):
        model = convert(encoder.g.model(encoder.x), unpad=unpad).SerializeToString()
        found = headwise.status(onnxruntime.InferenceSession(model, own))
        assert (found.served, found.unpadded) == (True, unpad)


def test_the_switch_outlasts_a_profile_and_a_session_outlasts_the_switch():
    encoder = Encoder()
    try:
        with headwise.profile(io.StringIO()):
            enable(unpad=True)
        session = onnxruntime.InferenceSession(encoder.g.model(encoder.x).SerializeToString())
    finally:
        disable()
    session.set_providers(["CPUExecutionProvider"])
    assert not session.run(None, encoder.g.feeds)[0][MASK == 0].any()


def convolved(e, x):
    swap = {"perm": [0, 2, 1]}
    return e.g.Transpose(e.g.Conv(e.g.Transpose(x, **swap), e.normal(8, 8, 3), pads=[1, 1]), **swap)


def in_branch(e, x):
    branches = {name: Graph(prefix=name) for name in ("then_branch", "else_branch")}
    return e.g.If(e.g.input("choice", True), **{name: g.body(g.CumSum(x, 1)) for name, g in branches.items()})


READERS = {
    "ReduceMean": lambda e, x: e.g.Sub(x, e.g.ReduceMean(x, [1])),
    "ReduceMax": lambda e, x: e.g.Sub(x, e.g.ReduceMax(x)),
    "LogSoftmax": lambda e, x: e.g.LogSoftmax(x, axis=1),
    "LayerNormalization": lambda e, x: e.g.LayerNormalization(e.g.Neg(x), np.ones((LENGTH, 8), np.float32), axis=1),
    "Slice": lambda e, x: e.g.Slice(x, [-1], [-1000], [1], [-1]),
    "Gather": lambda e, x: e.g.Gather(x, np.arange(len(MASK))[::-1]),
    "Reshape": lambda e, x: e.g.Reshape(e.g.Transpose(x, perm=[1, 0, 2]), e.g.Shape(x)),
    "ReduceSum": lambda e, x: e.g.Add(x, e.g.ReduceSum(e.g.Mul(x, e.g.Sub(1.0, e.weights)), [1])),
    "Conv": convolved,
    "If": in_branch,
}


@pytest.mark.parametrize("kind", READERS)
def test_a_graph_that_reads_its_padding_keeps_it(kind):
    encoder = Encoder()
    with pytest.warns(headwise.FallbackWarning, match=f"keeps its padding, since one of its {kind} nodes may read"):
        np.testing.assert_allclose(*encoder.results(READERS[kind](encoder, encoder.x)), atol=1e-4)


def test_what_reads_only_a_masked_tensor_is_safe():
    encoder = Encoder(between=lambda e, x: e.g.Reshape(convolved(e, e.g.Mul(x, e.weights)), e.g.Shape(x)))
    ours, stock = encoder.results(encoder.x)
    np.testing.assert_allclose(ours, stock * MASK[..., None], atol=1e-4)


@pytest.mark.parametrize(("hidden", "reason"), [(None, "does not use attention_mask"), (-3.0, "too little")])
def test_a_mask_that_hides_nothing(hidden, reason):
    encoder = Encoder(hidden=hidden)
    with pytest.warns(headwise.FallbackWarning, match=reason):
        np.testing.assert_allclose(*encoder.results(encoder.x), atol=1e-5)


def test_a_decoder_with_a_cache_keeps_its_padding():
    model, given = export("Llama", "eager", dynamo=False), feeds("Llama", 3, 20)
    with pytest.warns(headwise.FallbackWarning, match="has a cache"):
        assert_same(model, convert(model, unpad=True), given, calls=1, tolerance=2e-4)


def test_a_sequence_whose_padding_proves_visible_is_computed_whole():
    def leak(e, x):
        e.bias = e.g.Mul(e.bias, e.g.input("factors", np.float32([1, 1, 0, 1, 1, 1]).reshape(-1, 1, 1, 1)))
        return x

    encoder = Encoder(between=leak)
    ours, stock = encoder.results(encoder.x)
    np.testing.assert_allclose(ours, stock * (MASK | (np.arange(6) == 2)[:, None])[..., None], atol=1e-5)


def test_a_mask_that_marks_the_padding_loses_no_token():
    encoder = Encoder()
    where = next(node for node in encoder.g.nodes if node.op_type == "Where")
    where.input[1:] = where.input[:0:-1]
    np.testing.assert_allclose(*encoder.results(encoder.x), atol=1e-5)


def test_a_pooled_result_as_wide_as_the_fixed_length_is_not_taken_for_tokens():
    encoder = Encoder([len(MASK), LENGTH])
    g = encoder.g
    pooled = g.MatMul(g.Gather(encoder.x, 0, axis=1), encoder.normal(8, LENGTH))
    np.testing.assert_allclose(
        *encoder.results(g.DequantizeLinear(*g.DynamicQuantizeLinear(pooled, outputs=3))), atol=0.1
    )


@pytest.mark.parametrize("shape", [(0, 5), (2, 0), (0, 0), (1, 1)])
def test_the_smallest_batches(shape):
    encoder = Encoder()
    encoder.g.feeds |= batch(np.ones(shape, np.int64))
    fast = convert(encoder.g.model(encoder.x, encoder.g.Mul(encoder.x, encoder.weights)), unpad=True)
    assert [output.shape for output in run(fast, encoder.g.feeds)] == [(*shape, 8)] * 2


def test_packed_attention_refuses_tokens_that_do_not_match():
    g = Graph()
    x = g.input("x", np.ones((1, 2, 3, 4)))
    output = g.Attention(x, x, x, 1.0, *[None] * 11, np.ones((2, 2), np.int64), domain="ai.headwise")
    with pytest.raises(Exception, match="kept tokens"):
        run(g.model(output), g.feeds)

"""Whole ONNX models, as exporters and ONNX Runtime's optimizer write them."""

import numpy as np
import onnx
import pytest
from onnx_exports import MODELS, export, feeds
from onnx_support import Graph, assert_same, difference_in, rewritten, shapes_in
from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.optimizer import optimize_model

#: The newer exporter takes ten seconds for a model, so `make test` gives it these two, and `make test-models` the rest.
QUICK = {("ModernBERT", "sdpa", True, 18), ("Llama", "eager", True, 18)}
EXPORTS = [
    pytest.param(*choice, marks=[pytest.mark.pretrained] if choice[2] and choice not in QUICK else [])
    for name in MODELS
    if name not in ("BERT", "MPNet")  # test_onnx_unpad.py has those.
    for choice in [(name, kind, dynamo, 18) for kind in ("eager", "sdpa") for dynamo in (False, True)]
    # At 23 attention is one operator. ONNX Runtime cannot run the rotary operator that the exporter then writes.
    + [(name, "sdpa", True, 23)] * (name not in ("ModernBERT", "Llama"))
]


@pytest.mark.parametrize(("name", "implementation", "dynamo", "opset"), EXPORTS)
def test_an_export_agrees_on_padded_batches(name, implementation, dynamo, opset):
    model = export(name, implementation, dynamo, opset)
    fast, report = rewritten(model)
    blocks = MODELS[name][-1]
    assert (report.rewritten, report.left) == (blocks, {})
    assert (fast.graph.input, fast.graph.output) == (model.graph.input, model.graph.output)
    for batch, length in ((2, 16), (3, 53)):
        given = feeds(name, batch, length)
        assert_same(model, fast, given, blocks, tolerance=2e-4)
    if name != "T5":  # Its position bias is queries × keys.
        shapes = shapes_in(fast, given)
        assert not {(53, 53), (36, 53), (26, 26)} & {shape[-2:] for shape in shapes}
        assert name != "Llama" or (3, 4, 53, 8) not in shapes, "its keys are repeated"


@pytest.fixture(scope="module")
def two_layers():
    return export("cross-encoder", "eager", dynamo=False, num_hidden_layers=2)


@pytest.mark.pretrained
@pytest.mark.parametrize("file", ["model", "model_quantized"])
def test_the_published_minilm(file, cli):
    from huggingface_hub import hf_hub_download

    printed = cli(
        "onnx", hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"), "-o", "fast.onnx", "--unpad"
    ).out
    assert "Rewrote 6 of 6" in printed and "no work on padding" in printed
    assert float(printed.split("at most ")[1][:7]) < 1e-5
    assert difference_in(printed) < 1e-5 if file == "model" else "rounding noise" in printed


@pytest.mark.parametrize("level", [0, 2])
@pytest.mark.parametrize("fusion", [None, "enable_attention", "use_multi_head_attention"])
def test_the_blocks_are_found_after_onnx_runtimes_transformer_optimizer(two_layers, fusion, level, tmp_path):
    fusions = FusionOptions("bert")
    if fusion:
        setattr(fusions, fusion, not getattr(fusions, fusion))
    onnx.save(two_layers, path := tmp_path / "model.onnx")
    model = optimize_model(str(path), "bert", 4, 32, optimization_options=fusions, opt_level=level).model
    assert "SkipLayerNormalization" in [node.op_type for node in model.graph.node]
    fast, report = rewritten(model)
    assert (report.rewritten, report.left) == (2, {})
    assert_same(model, fast, feeds("cross-encoder", 3, 9), calls=2, tolerance=2e-4)


@pytest.mark.pretrained
@pytest.mark.parametrize("level", [0, 1, 2])
@pytest.mark.parametrize("fusion", [None, "enable_attention", "use_multi_head_attention"])
def test_the_published_minilm_after_the_optimizer(fusion, level):
    from huggingface_hub import hf_hub_download

    fusions, path = FusionOptions("bert"), hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    if fusion:
        setattr(fusions, fusion, not getattr(fusions, fusion))
    model = optimize_model(path, "bert", 12, 384, optimization_options=fusions, opt_level=level).model
    given = feeds("cross-encoder", 3, 9)
    assert_same(model, rewritten(model)[0], given | {"token_type_ids": 0 * given["input_ids"]}, 6, tolerance=1e-4)


def test_values_after_onnx_runtimes_own_operators_get_their_types_and_ranks():
    g, random = Graph(), np.random.default_rng(0)
    tokens, ones = g.input("tokens", np.int32([[1, 2, 0]]), ["batch", "length"]), np.ones(8, np.float32)
    table, weights = random.standard_normal((3, 8), np.float32), random.standard_normal((8, 24), np.float32) / 3
    own = {"domain": "com.microsoft"}
    x, lengths = g.EmbedLayerNormalization(tokens, None, table, table, None, ones, ones, tokens, outputs=2, **own)
    x = g.Attention(x, weights, weights[0], lengths, num_heads=2, **own)
    x = g.SkipLayerNormalization(x, x, ones, outputs=4, **own)[3]
    x = g.SimplifiedLayerNormalization(g.BiasGelu(x, ones, **own), ones)
    x = g.MultiHeadAttention(x, x, x, num_heads=2, **own)
    for _ in range(2):
        x = g.FusedMatMul(g.Softmax(g.FusedMatMul(x, x, transB=1, **own)), x, **own)
    model = g.model(x)
    assert_same(model, rewritten(model)[0], g.feeds, calls=4)

"""The native model against its three exports, and its training against PyTorch's."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from networks import EXAMPLES, FEATURES, graph_of, import_file, network, perturb, random_data, without_dropout

import headwise

NETWORKS = EXAMPLES | FEATURES


def run_torch(path, inputs):
    with torch.no_grad():
        return import_file(path).load()(*map(torch.from_numpy, inputs.values())).numpy()


def run_keras(path, inputs):
    arrays = list(inputs.values())
    return import_file(path).load()(arrays if len(arrays) > 1 else arrays[0]).detach().numpy()


def run_onnx(path, inputs):
    onnx.checker.check_model(path, full_check=True)
    return onnxruntime.InferenceSession(path).run(None, {k: np.ascontiguousarray(v) for k, v in inputs.items()})[0]


def run_onnx_rewritten(path, inputs):
    blocks = sum(node.op_type == "Attention" for node in onnx.load(path).graph.node)
    session = headwise.onnxruntime.InferenceSession(path) if blocks else onnxruntime.InferenceSession(path)
    before = headwise.call_counts()["forward"]
    (output,) = session.run(None, {name: np.ascontiguousarray(array) for name, array in inputs.items()})
    assert headwise.call_counts()["forward"] - before == blocks
    return output


RUNNERS = {"torch": run_torch, "keras": run_keras, "onnx": run_onnx, "onnx rewritten": run_onnx_rewritten}


@pytest.mark.parametrize("target", RUNNERS)
@pytest.mark.parametrize("name", NETWORKS)
def test_an_export_computes_the_same_function(name, target, tmp_path):
    model = perturb(headwise.Model(NETWORKS[name]))
    path = model.export(tmp_path, to=target.split()[0])[0]
    for samples, length in ((3, 12), (2, 5)):
        inputs = random_data(model, samples, length=length)
        del inputs["y"]
        np.testing.assert_allclose(RUNNERS[target](path, inputs), model.predict(inputs), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("target", RUNNERS)
def test_late_positions_agree(target, tmp_path):
    model = headwise.Model(network("PositionalEncoding() Dense(6)", "(None, 6)"))
    inputs = {"x": np.zeros((1, 5000, 6), np.float32)}
    np.testing.assert_allclose(
        RUNNERS[target](model.export(tmp_path, to=target.split()[0])[0], inputs), model.predict(inputs), atol=2e-5
    )


def torch_loss(graph, output, data):
    last, loss, y = graph["nodes"][-1], graph["training"]["loss"], data["y"]
    are_logits = last["op"] == "dense"
    if loss == "mean_squared_error":
        return torch.nn.functional.mse_loss(output, y)
    if loss == "binary_crossentropy":
        return torch.nn.functional.binary_cross_entropy(output.sigmoid() if are_logits else output, y)
    logs = output.log_softmax(-1) if are_logits else output.clamp(min=1e-7 if last["op"] == "pooling" else 0).log()
    rows = -logs.gather(-1, y[..., None])[..., 0] if loss.startswith("sparse") else -(logs * y).sum(-1)
    return rows.mean() if last["padding"] is None else rows[data[graph["nodes"][last["padding"]]["name"]] != 0].mean()


def torch_optimizer(training, parameters):
    common = {"lr": training["learning_rate"], "weight_decay": training["weight_decay"]}
    if training["optimizer"] == "SGD":
        return torch.optim.SGD(parameters, momentum=training["momentum"], **common)
    betas = training["beta_1"], training["beta_2"]
    return getattr(torch.optim, training["optimizer"])(parameters, betas=betas, eps=training["epsilon"], **common)


@pytest.mark.parametrize("name", NETWORKS)
def test_ten_steps_follow_pytorch(name, tmp_path):
    model = perturb(headwise.Model(without_dropout(NETWORKS[name])))
    module = import_file(model.export(tmp_path, to="torch")[0]).load().train()
    graph = graph_of(model)
    training = graph["training"]
    optimizer = torch_optimizer(training, module.parameters())
    for step in range(10):
        data = random_data(model, 3 if name.endswith("attention") else 15, seed=step, length=25)
        tensors = {key: torch.from_numpy(array) for key, array in data.items()}
        if decay := training["decay"]:
            periods = step // decay["steps"] if decay["staircase"] else step / decay["steps"]
            optimizer.param_groups[0]["lr"] = training["learning_rate"] * decay["rate"] ** periods
        loss = torch_loss(graph, module(*list(tensors.values())[:-1]), tensors)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), training["gradient_clip"] or float("inf"))
        optimizer.step()
        assert model.train(data, epochs=1, validation=data)[-1]["loss"] == pytest.approx(loss.item(), abs=1e-4)


def test_stock_layers_are_used_where_they_fit(tmp_path, caplog):
    caplog.set_level("INFO")
    fitting, other = (headwise.Model(EXAMPLES[name]) for name in ("self_attention", "cross_attention"))
    assert (
        "nn.MultiheadAttention(embed_dim=512, num_heads=8"
        in fitting.export(tmp_path / "a.py", to="pytorch")[0].read_text()
    )
    assert "explicit" not in caplog.text
    assert "= Attention(" in other.export(tmp_path / "b.py", to="torch")[0].read_text()
    assert "explicit projections, not nn.MultiheadAttention: 4 heads × key_dim 32 is not the width, 256" in caplog.text
    assert "layers.MultiHeadAttention(" in other.export(tmp_path / "c.py", to="tensorflow")[0].read_text()
    graph = onnx.load(other.export(tmp_path / "d.onnx", to="onnx")[0]).graph
    assert [node.domain for node in graph.node if node.op_type == "Attention"] == [""]
    shapes = {i.name: [d.dim_param or d.dim_value for d in i.type.tensor_type.shape.dim] for i in graph.input}
    assert shapes == {"x": ["batch", 64, 256], "context": ["batch", "context_length", 256]}


def test_exported_source_passes_a_linter_and_names_stay_names(tmp_path):
    inputs = "{'\"\"\"; import os #': (4, 8), 'self': (4, 8)}"
    hostile = f"network torch {{ input: {inputs} layers: MultiHeadAttention(2, mode='cross') }}"
    for name, source in (NETWORKS | {"hostile": hostile}).items():
        for target in ("torch", "keras"):
            text = headwise.Model(source).export(tmp_path / f"{name}_{target}.py", to=target.split()[0])[0].read_text()
            assert "import os" not in text
            assert "import headwise" not in text
    result = subprocess.run(
        [sys.executable, "-m", "ruff", "check", "--isolated", "--select=E,F,W", "--line-length=120", tmp_path],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout
    assert run_torch(tmp_path / "hostile_torch.py", dict.fromkeys("ab", np.ones((1, 4, 8), np.float32))).shape == (
        1,
        4,
        8,
    )


@pytest.mark.parametrize("to", ["torch", "keras", "onnx"])
@pytest.mark.parametrize("op", ["flatten", "dropout", "activation"])
def test_an_unknown_primitive_is_not_exported(op, to, tmp_path, monkeypatch):
    """Alone in its layer, in a block, and after a dense product."""
    layers = {"flatten": "Flatten()", "dropout": "TransformerEncoder(2, 8, 0.1)", "activation": 'Dense(4, "relu")'}
    model = headwise.Model(f"network N {{ input: (3, 4) layers: {layers[op]} }}")
    monkeypatch.setattr(
        "headwise._models.export.graph.Node.op", property(lambda node: "new" if node["op"] == op else node["op"])
    )
    with pytest.raises(NotImplementedError, match="the primitive 'new'"):
        model.export(tmp_path / "out", to=to)
    assert not any(path.is_file() for path in tmp_path.rglob("*"))

import numpy as np
import onnxruntime
import pytest
import torch
from networks import EXAMPLES, graph_of, import_file, network, perturb, random_data

import headwise


def heads_of(model):
    return [node["heads"] for node in graph_of(model)["nodes"] if node["op"] == "attention"]


def test_the_head_that_goes_is_the_one_that_autograd_finds_weakest(tmp_path):
    for seed in range(3):
        model = perturb(headwise.Model(network("MultiHeadAttention(8) Dense(3, 'tanh')", "(5, 16)"), seed=seed))
        data = random_data(model, 6)
        module = import_file(model.export(tmp_path / f"m{seed}.py", to="torch")[0]).load()
        projection, total = module.attention_1.out_proj.weight, 0
        for x, y in zip(torch.from_numpy(data["x"]), torch.from_numpy(data["y"]), strict=True):
            (gradient,) = torch.autograd.grad((module(x[None]) - y).square().sum(), projection)
            total += (gradient * projection).view(16, 8, 2).sum((0, 2)).abs()
        kept = model._core.prune(data, 7, None)[1]
        assert set(range(8)) - set(kept[1]) == {int(total.argmin())}


@pytest.mark.parametrize(("name", "keep", "expected"), [("translator", 9, 9), ("language_model", 5, 6)])
def test_a_pruned_model_is_the_silenced_one_and_trains_and_exports(name, keep, expected, tmp_path):
    model = perturb(headwise.Model(EXAMPLES[name]))
    data = random_data(model, 8)
    model.train(data, epochs=1)
    kept = model._core.prune(data, keep, None)[1]
    smaller = model.prune(data, keep=keep)
    assert sum(heads_of(smaller)) == expected and min(heads_of(smaller)) >= 1
    assert smaller.summary()["parameters"] < model.summary()["parameters"]
    size = 2 if name == "language_model" else 1
    silence = [
        (layer, head) for layer, groups in enumerate(kept.values()) for head in range(4) if head // size not in groups
    ]
    with headwise.capture(model, silence):
        silenced = model.predict(data)
    np.testing.assert_allclose(smaller.predict(data), silenced, atol=1e-6)

    smaller.save(tmp_path / "small")
    loaded = headwise.Model(tmp_path / "small")
    assert loaded.train(data, epochs=3)[-1]["loss"] < smaller.evaluate(data)["loss"]
    inputs = {key: value for key, value in data.items() if key != "y"}
    exported = onnxruntime.InferenceSession(loaded.export(tmp_path, to="onnx")[0]).run(None, inputs)[0]
    np.testing.assert_allclose(exported, loaded.predict(data), atol=1e-5)
    module = import_file(loaded.export(tmp_path, to="torch")[0]).load()
    np.testing.assert_allclose(module(*map(torch.from_numpy, inputs.values())).detach(), exported, atol=1e-5)


def test_the_command(cli):
    model = headwise.Model(EXAMPLES["tagger"])
    model.save("m")
    np.savez("d.npz", **random_data(model, 4))
    printed = cli("prune", "m", "--data", "d.npz", "--keep", 2, "-o", "small").out
    assert "67,913" in printed and "43,049" in printed and "Accuracy" in printed
    assert heads_of(headwise.Model("small")) == [1, 1]
    assert "expected 2 to 8" in cli("prune", "m", "--data", "d.npz", "--keep", 1, "-o", "small", status=2).err
    assert "would be overwritten" in cli("prune", "m", "--data", "d.npz", "--keep", 2, "-o", "m", status=2).err

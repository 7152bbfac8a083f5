import contextlib
import threading

import numpy as np
import pytest
from networks import EXAMPLES, FEATURES, network, random_data

import headwise

DROPPING = network(
    "Embedding(9, 16, true) PositionalEncoding() TransformerEncoder(2, 32, 0.2) Output(9)",
    "(30,)",
    "train { batch_size: 24, validation_split: 0.2, epochs: 4 }",
)


def weights_of(model):
    return np.concatenate([weight.ravel() for weight in model.get_weights().values()])


def trained(source=DROPPING, seed=0, **options):
    model = headwise.Model(source, seed=seed)
    model.train(random_data(model, 70), **options)
    return model


def test_a_seed_repeats_a_run_on_any_number_of_threads():
    before, runs = headwise.get_num_threads(), []
    for threads in (1, 2, 5):
        headwise.set_num_threads(threads)
        runs.append(weights_of(trained()))
    headwise.set_num_threads(before)
    assert (runs[0] == runs[1]).all() and (runs[0] == runs[2]).all()
    assert (runs[0] != weights_of(trained(seed=1))).any()


def test_an_interrupted_run_resumes_to_the_same_file(tmp_path):
    def interrupt(step):
        if (step.epoch, step.step) == (3, 2):
            raise KeyboardInterrupt

    trained(checkpoint=tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        trained(checkpoint=tmp_path / "cut", on_step=interrupt)
    model = headwise.Model.load(tmp_path / "cut")
    assert len(model.history) == 2
    model.train(random_data(model, 70), resume=True, checkpoint=tmp_path / "cut")
    assert (tmp_path / "cut").read_bytes() == (tmp_path / "whole").read_bytes()
    assert len(model.train(random_data(model, 70), epochs=2)) == 6


def test_dropout_keeps_its_share_and_its_gradient_has_the_same_pattern():
    source = network("Dense(400, use_bias=false) Dropout(0.25)", "(1,)", "optimizer: SGD(1) train { batch_size: 1 }")
    model = headwise.Model(source)
    model.set_weights({"dense_1.0.weight": np.ones((1, 400))})
    loss = model.train([[1.0]], np.zeros((1, 400)), epochs=1)[0]["loss"]
    change = 1 - weights_of(model)
    kept = change != 0
    assert 0.68 < kept.mean() < 0.82
    assert loss == pytest.approx(kept.mean() / 0.75**2)
    np.testing.assert_allclose(change[kept], 2 / 400 / 0.75**2, rtol=1e-4)


def test_padding_changes_neither_the_loss_nor_the_training():
    source = network("Embedding(9, 8, true) MultiHeadAttention(2, rope=true) Output(9)", "(None,)")
    short, long = headwise.Model(source), headwise.Model(source)
    data = random_data(short, 20)
    wider = {"x": np.pad(data["x"], ((0, 0), (0, 3))), "y": np.pad(data["y"], ((0, 0), (0, 3)), constant_values=-100)}
    assert short.train(data, epochs=2) == long.train(wider, epochs=2)
    present = data["x"] != 0
    assert short.evaluate(data)["accuracy"] == (short.predict(data).argmax(-1) == data["y"])[present].mean()


def test_training_stops_early_when_validation_gets_worse():
    model = headwise.Model(network("Output(2)", "(1,)", "train { epochs: 50, early_stopping: 2 }"))
    history = model.train([[1.0]], [0], validation=([[1.0]], [1]))
    assert len(history) == 3
    assert history[0]["validation_loss"] < history[1]["validation_loss"]
    assert len(model.train([[1.0]], [0], resume=True)) == 3


def test_validation_is_drawn_from_the_whole_of_a_sorted_file():
    model = headwise.Model(network("Output(2)", "(1,)", "optimizer: SGD(0) train { validation_split: 0.3 }"))
    assert 0.3 < model.train(np.ones((400, 1)), np.arange(400) // 200, epochs=1)[0]["validation_accuracy"] < 0.7


def test_divergence_is_an_error_that_leaves_finite_weights():
    model = headwise.Model(network("Dense(4) Dense(1)", "(4,)", "optimizer: SGD(1000)"))
    with pytest.raises(RuntimeError, match="diverged at step"):
        model.train(random_data(model, 200))
    assert np.isfinite(weights_of(model)).all()


def test_a_callback_may_run_the_model_but_not_train_it():
    model = headwise.Model(DROPPING)
    data, losses = random_data(model, 30), []
    model.train(data, epochs=2, on_step=lambda step: losses.append(model.evaluate(data)["loss"]))
    assert losses[1] < losses[0]
    with pytest.raises(ValueError, match="being trained already"):
        model.train(data, on_epoch=lambda epoch: model.train(data))


def test_threads_may_share_a_model():
    model = headwise.Model(DROPPING)
    data = random_data(model, 40)
    calls = [lambda: model.train(data, epochs=1), lambda: model.predict(data)] * 3
    threads = [threading.Thread(target=call) for call in calls]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(model.history) == 3


def test_any_type_and_strides_give_the_same_prediction():
    model = headwise.Model(FEATURES["activations"])
    x = np.arange(4 * 30).reshape(4, 3, 2, 5) % 7
    expected = model.predict(x.astype(np.float32))
    for form in (x.tolist(), x.astype(np.uint8), np.asfortranarray(x, ">f8"), x.astype(np.float16)[::-1].copy()[::-1]):
        assert (model.predict(form) == expected).all()
    assert model.predict(x[:0]).shape == (0, 3)


def changed(name, index, value):
    def change(data):
        data[name] = data[name].astype(np.float64)
        data[name][index] = value

    return change


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("tagger", changed("x", (2, 5), 500), r"x\[2, 5\] is 500; expected a token id from 0 to 499"),
        ("tagger", changed("x", (2, 5), 1.5), r"x\[2, 5\] is 1.5"),
        ("tagger", changed("y", (2, 0), -1), r"y\[2, 0\] is -1; expected a class from 0 to 8"),
        ("tagger", lambda d: d.update(x=d["x"][:, 1:]), r"x has shape \[4, 39\]; expected \[samples, 40\]"),
        ("tagger", lambda d: d.update(y=d["y"][1:]), "y has 3 samples, but x has 4"),
        ("tagger", lambda d: d.update(y=d["y"][:, 0]), "GlobalAveragePooling1D"),
        ("tagger", lambda d: d.update(y=np.eye(9)[d["y"]]), "need the loss categorical_crossentropy"),
        ("tagger", lambda d: d.update(x=d["x"] * 0), "every token of the data is padding"),
        ("tagger", lambda d: d.update(x=d["x"].astype(complex)), "x has the type complex"),
        ("tagger", lambda d: d.pop("y"), "no array y"),
        ("self_attention", changed("x", (1, 2, 3), np.nan), r"x\[1, 2, 3\] is NaN"),
        ("self_attention", changed("x", (1, 2, 3), 1e300), "that float32 can hold"),
        ("self_attention", lambda d: d.update(y=d["y"][:, 0]), "GlobalAveragePooling1D"),
        ("cross_attention", lambda d: d.pop("context"), "no array context"),
        ("sentiment", lambda d: d.update(x=np.ones((4, 5001))), "more than the max_len of its positions, 5000"),
        ("length_first", changed("memory", (7, 1, 0), np.inf), r"memory\[7, 1, 0\] is inf"),
        ("length_first", changed("y", (7, 1, 0), 2), "a probability from 0 to 1"),
    ],
)
def test_bad_data_names_the_array_and_the_place(name, change, message):
    model = headwise.Model((EXAMPLES | FEATURES)[name])
    data = random_data(model, 4)
    change(data)
    with pytest.raises(ValueError, match=message):
        model.train(data)


def test_a_job_too_large_for_memory_is_refused():
    model = headwise.Model(network("PositionalEncoding(10000000) Dense(1000000)", "(None, 1)"))
    with pytest.raises(ValueError, match="GB of memory, and the limit"):
        model.predict(np.ones((1, 10**7, 1), np.float32))


@pytest.mark.parametrize(
    ("output", "loss"),
    [
        ("3", "sparse_categorical_crossentropy"),
        ("3", "categorical_crossentropy"),
        ("1, 'sigmoid'", "binary_crossentropy"),
    ],
)
def test_class_weight_scales_each_samples_loss_and_gradient_but_not_validation(output, loss):
    sections = f'loss: "{loss}" optimizer: SGD(1) train {{ class_weight: {{0: 0.5, "1": 4}} }}'
    model, random = headwise.Model(network(f"Output({output})", "(4,)", sections)), np.random.default_rng(0)
    x, classes = random.normal(size=(20, 4)), random.integers(2 if "binary" in loss else 3, size=20)
    targets = classes[:, None] if "binary" in loss else np.eye(3)[classes]
    y = classes if "sparse" in loss else targets
    p, before, factors = model.predict(x), model.get_weights(), np.array([0.5, 4, 1])[classes]
    losses = -np.log(abs(1 - targets - p)[:, 0] if "binary" in loss else (p * targets).sum(1))
    assert model.evaluate(x, y)["loss"] == pytest.approx(losses.mean(), rel=1e-5)
    (epoch,) = model.train(x, y, epochs=1, validation=(x, y))
    assert epoch["loss"] == pytest.approx((factors * losses).mean(), rel=1e-5)
    assert epoch["validation_loss"] == model.evaluate(x, y)["loss"]
    step = before["output_1.0.weight"] - model.get_weights()["output_1.0.weight"]
    np.testing.assert_allclose(step, x.T @ (factors[:, None] * (p - targets)) / 20, atol=1e-5)


def test_class_weight_names_labels_as_the_data_does():
    def trained(weights, labels):
        layers = "Embedding(9, 4, true) GlobalAveragePooling1D() Output(2)"
        model = headwise.Model(network(layers, "(None,)", f"train {{ class_weight: {weights} }}"))
        return model.train(["a b", "b c", "c d"], labels, epochs=2)

    expected = trained("{1: 3}", [0, 1, 0])
    assert expected != trained("{0: 3}", [0, 1, 0])
    assert trained("{'ÉTÉ': 3}", ["hiver", "été", "hiver"]) == trained("{2: 3}", [1, 2, 1]) == expected
    with pytest.raises(ValueError, match="the class spma; expected an index from 0 to 1, or one of ham"):
        trained("{spma: 3}", ["ham", "spam", "ham"])
    with pytest.raises(ValueError, match="has 1 and spam, which are one class"):
        trained("{spam: 3, 1: 2}", ["ham", "spam", "ham"])


def overfitting(settings):
    """Training moves the weight towards 1, and passes the 0.5 that validation wants."""
    sections = f"optimizer: Adam(0.15) train {{ {settings} }}"
    model = headwise.Model(network("Dense(1, use_bias=false)", "(1,)", sections))
    model.set_weights({"dense_1.0.weight": [[0.0]]})
    return model


OVERFITTED = {"data": ([[1.0]], [1.0]), "validation": ([[1.0]], [0.5])}


@pytest.mark.parametrize(("stopping", "epochs"), [("early_stopping: 2", 5), ("", 8)])
def test_the_best_weights_are_restored_however_the_run_ends(stopping, epochs):
    model, plain = overfitting(f"restore_best_weights: true {stopping}"), overfitting(stopping)
    history = model.train(**OVERFITTED, epochs=8)
    assert (history, len(history)) == (plain.train(**OVERFITTED, epochs=8), epochs)
    losses = [epoch["validation_loss"] for epoch in history]
    assert model.evaluate(OVERFITTED["validation"])["loss"] == min(losses) == losses[2]
    with pytest.raises(ValueError, match="other data"):
        model.train([[2.0]], [1.0], epochs=9, resume=True)
    assert model.evaluate(OVERFITTED["validation"])["loss"] == min(losses)
    assert model.train(OVERFITTED["validation"], epochs=1)[-1]["loss"] == min(losses)


def test_a_new_model_resumes_its_checkpoint_and_replaces_no_other(tmp_path):
    path, whole = tmp_path / "m", tmp_path / "whole"
    overfitting("").train(**OVERFITTED, epochs=2, checkpoint=path, resume=True)
    before, model, other = path.read_bytes(), overfitting(""), overfitting("")
    other.train([[2.0]], [1.0], epochs=3)
    for each, message in ((model, "other data"), (other, "a finished run"), (overfitting("batch_size: 1"), "network")):
        with pytest.raises(ValueError, match=message):
            each.train([[2.0]], [1.0], epochs=4, checkpoint=path, resume=True)
    assert (path.read_bytes(), model.history) == (before, [])
    history = model.train(**OVERFITTED, epochs=4, checkpoint=path, resume=True)
    assert history == overfitting("").train(**OVERFITTED, epochs=4, checkpoint=whole)
    assert path.read_bytes() == whole.read_bytes()
    path.write_bytes(before[:-1])
    with pytest.raises(ValueError, match="cannot resume from"):
        overfitting("").train(**OVERFITTED, checkpoint=path, resume=True)
    assert len(overfitting("").train(**OVERFITTED, epochs=1, checkpoint=path, resume=True, force=True)) == 1


@pytest.mark.parametrize("restoring", ["", "restore_best_weights: true"])
def test_a_run_that_stopped_early_at_its_last_epoch_resumes_to_the_same_file(restoring, tmp_path):
    for name, epochs in (("whole", 9), ("cut", 5), ("cut", 9)):
        model = overfitting(f"early_stopping: 2 {restoring}")
        assert len(model.train(**OVERFITTED, epochs=epochs, checkpoint=tmp_path / name, resume=True)) == 5
    assert (tmp_path / "cut").read_bytes() == (tmp_path / "whole").read_bytes()


@pytest.mark.parametrize("stop", [2, 5])
@pytest.mark.parametrize("is_interrupted", [True, False])
def test_a_run_that_restores_its_best_weights_resumes_to_the_same_file(stop, is_interrupted, tmp_path):
    overfitting("restore_best_weights: true").train(**OVERFITTED, epochs=7, checkpoint=tmp_path / "whole")
    model = overfitting("restore_best_weights: true")

    def interrupt(_):
        if is_interrupted and len(model.history) == stop:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        model.train(**OVERFITTED, epochs=7 if is_interrupted else stop, checkpoint=tmp_path / "cut", on_epoch=interrupt)
    headwise.Model(tmp_path / "cut").train(**OVERFITTED, epochs=7, checkpoint=tmp_path / "cut", resume=True)
    assert (tmp_path / "cut").read_bytes() == (tmp_path / "whole").read_bytes()

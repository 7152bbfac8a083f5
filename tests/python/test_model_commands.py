import csv
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from networks import EXAMPLE_FOLDER, EXAMPLES, make_example_data, network
from support import python

import headwise

CPP_EXAMPLE = Path(__file__).parents[2] / "build/dev/tests/cpp/example_train"


@pytest.mark.parametrize("name", ["self_attention", "stacked_attention", "cross_attention", "tagger"])
def test_an_example_trains_runs_and_exports(name, cli, tmp_path):
    source, data = EXAMPLE_FOLDER / f"{name}.neural", make_example_data(name, tmp_path, 6)
    assert "epoch 2/2: loss" in cli("train", source, "--data", data, "-o", "m.safetensors", "--epochs", 2).out
    assert (tmp_path / "m.curves.png").read_bytes().startswith(b"\x89PNG")
    assert cli("summary", "m.safetensors").out == cli("summary", source).out
    assert "accuracy" in cli("run", "m.safetensors", "--data", data, "-o", "out.npy").out
    assert (np.load("out.npy") == headwise.Model("m.safetensors").predict(data)).all()
    cli("run", source, "--data", data, "-o", "drawn.npy", "--seed", 3)
    assert (np.load("drawn.npy") == headwise.Model(source, seed=3).predict(data)).all()
    assert "Wrote m.py, m.weights.npz" in cli("export", "m.safetensors", "--to", "pytorch", "-o", "m.py").out
    assert "Wrote m.onnx" in cli("export", source, "--to", "onnx", "-o", "m.onnx").out


def test_a_text_classifier_learns_and_cpp_predicts_the_same(cli, tmp_path):
    data = make_example_data("sentiment", tmp_path, 1500)
    data.write_text(data.read_text().replace("positive", "=1+1"))
    cli("train", EXAMPLE_FOLDER / "sentiment.neural", "--data", data, "-o", "m", "--epochs", 6)
    text = "The food was awful, but the music was superb."
    assert cli("run", "m", "--text", text).out.startswith("=1+1 (")
    cli("run", "m", "--data", data, "-o", "out.csv")
    with Path("out.csv").open() as predicted, data.open() as given:
        pairs = zip(csv.DictReader(predicted), csv.DictReader(given), strict=True)
        assert np.mean([a["prediction"] == b["label"].replace("=", "'=") for a, b in pairs]) > 0.97
    printed = subprocess.run([CPP_EXAMPLE, "m", text], capture_output=True, text=True, check=True).stdout
    assert (np.array(printed.split(), np.float32) == headwise.Model("m").predict_text(text)).all()


def test_a_language_model_generates(cli):
    Path("text.txt").write_text("one two three four five. " * 300)
    cli("train", EXAMPLE_FOLDER / "language_model.neural", "--data", "text.txt", "-o", "m", "--epochs", 6)
    assert cli("run", "m", "--text", "three f", "--max-tokens", 84).out == ("three four five. one two " * 4)[:91] + "\n"
    model = headwise.Model("m")
    drawn = [model.generate("one", temperature=3, seed=seed) for seed in (0, 0, 1)]
    assert drawn[0] == drawn[1] != drawn[2]


def test_an_encoder_decoder_generates_until_its_end(cli):
    Path("pairs.tsv").write_text("source\ttarget\n" + "good day\tguten Tag!\ngood night\tgute Nacht, du\n" * 100)
    cli("train", EXAMPLE_FOLDER / "translator.neural", "--data", "pairs.tsv", "-o", "m", "--epochs", 5)
    assert cli("run", "m", "--text", "good night").out == "gute Nacht, du\n"
    assert cli("run", "m", "--text", "good day", "--max-tokens", 1).out == "guten\n"


def test_a_killed_run_resumes_to_the_same_file(cli, tmp_path):
    arguments = ["train", EXAMPLE_FOLDER / "sentiment.neural", "--data", make_example_data("sentiment", tmp_path, 3000)]
    cli(*arguments, "--epochs", 8, "--seed", 5, "-o", "whole")
    killed_at_its_first_report = (
        "import os, signal, headwise.cli\n"
        "kill = lambda _, accuracy: accuracy and os.kill(os.getpid(), signal.SIGKILL)\n"
        "headwise.cli._train.describe_metrics = kill\n"
        "headwise.cli.main()"
    )
    killed = python("-c", killed_at_its_first_report, *arguments, "--epochs", 8, "--seed", 5, "-o", "cut")
    assert (killed.returncode, len(headwise.Model("cut").history)) == (-signal.SIGKILL, 1)
    cli(*arguments, "-o", "cut", "--resume")
    assert Path("cut").read_bytes() == Path("whole").read_bytes()
    assert "finished already" in cli(*arguments, "-o", "cut", "--resume").out
    assert "has the seed 5" in cli(*arguments, "-o", "cut", "--resume", "--seed", 6, status=2).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train two.neural --data d.npz -o m", "pick one with --network"),
        ("train a.neural --data d.npz -o d.npz", "would be overwritten"),
        ("train a.neural --data d.npz -o a.neural", "names a source file"),
        ("train a.neural --data d.npz -o no/m", "there is no folder"),
        ("train a.neural --data absent.csv -o m", "absent.csv"),
        ("train two.neural --network Tagger --data d.npz -o saved --resume", "holds another network"),
        ("run saved", "either --data or --text"),
        ("run saved --data d.npz -o out.txt", "expected an .npy"),
        ("run saved --text hello", "does not read text"),
        ("run two.neural --network Tagger --text hello", "has no vocabulary"),
        ("run d.npz --data d.npz", "not a Headwise model"),
        ("export saved --to jax -o m", "expected torch, keras or onnx"),
        ("export saved --to torch -o m.pt", "ends in .py"),
        ("export saved --to torch -o torch.py", "would hide the module torch"),
        ("export saved --to keras -o keras.py", "would hide the module keras"),
    ],
)
def test_bad_input_exits_with_2(cli, arguments, message):
    Path("a.neural").write_text(network("Dense(1)", "(1,)"))
    Path("two.neural").write_text(network("Dense(1)", "(1,)") + EXAMPLES["tagger"])
    np.savez("d.npz", x=[[1.0]], y=[1.0])
    headwise.Model("a.neural").save("saved")
    assert message in cli(*arguments.split(), status=2).err


def _classifier(last):
    return network(f"Embedding(9, 4) MultiHeadAttention(2) GlobalAveragePooling1D() {last}", "(None,)")


@pytest.mark.parametrize(
    ("last", "labels"),
    [
        ("Output(2)", "a b c"),
        ("Output(3)", "1 5"),
        ("Output(3)", "-1 1"),
        ("Output(3)", "1 2 3 4"),
        ("Dense(2)", "a b"),
    ],
)
def test_labels_that_do_not_fit_get_advice_that_works(cli, last, labels):
    Path("d.csv").write_text("text,label\n" + "".join(f"so good,{label}\n" for label in labels.split()))
    command = ["train", "a.neural", "--data", "d.csv", "-o", "m", "--epochs", 1]
    Path("a.neural").write_text(_classifier(last))
    advised = f"Output({len(labels.split())})"
    assert f"end the network with {advised}" in cli(*command, status=2).err
    Path("a.neural").write_text(_classifier(advised))
    assert "have no name" not in cli(*command).err
    assert headwise.Model("m").classes == labels.split()


def test_spare_outputs_and_misleading_names_are_pointed_out(cli):
    Path("d.csv").write_text("text,label\nso good,a\nso bad,b\n")
    Path("a.neural").write_text(_classifier("Output(3)"))
    said = cli("train", "a.neural", "--data", "d.csv", "-o", "m.onnx", "--epochs", 1).err
    assert "has 3 outputs, and 2 would do" in said and said.count("m.onnx will hold a safetensors file") == 1
    assert "m.pt will hold a safetensors" in cli("prune", "m.onnx", "--data", "d.csv", "--keep", 1, "-o", "m.pt").err
    assert "a.jpg will hold an HTML page" in cli("inspect", "m.pt", "--text", "so good", "-o", "a.jpg").err
    assert "cannot load my-model.py" in cli("export", "m.pt", "--to", "torch", "-o", "my-model.py").err
    assert "warning" not in cli("inspect", "m.pt", "--text", "so good", "-o", "a.html").err
    assert "warning" not in cli("export", "m.pt", "--to", "torch", "-o", "my_model.py").err


def test_a_huge_loss_is_printed_short(cli):
    Path("a.neural").write_text(network("Dense(1)", "(1,)"))
    np.savez("d.npz", x=[[0.0]], y=[2e10])
    assert cli("run", "a.neural", "--data", "d.npz").out == "loss 4.0000e+20\n"


def test_what_is_not_a_data_file_is_named(tmp_path):
    model = headwise.Model(_classifier("Output(2)"))
    for text in ("good", "The food was great.", "A long text. " * 99):
        with pytest.raises(FileNotFoundError, match="put a text in a list"):
            model.predict(text)
    (tmp_path / "d.parquet").write_bytes(b"PAR1\x15\x00\xffPAR1")
    with pytest.raises(ValueError, match="is a Parquet file"):
        model.train(tmp_path / "d.parquet")

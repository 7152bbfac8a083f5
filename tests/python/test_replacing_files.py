"""No command replaces its own input, or a file of the user's that they did not name."""

import errno
import os
import stat
from pathlib import Path

import numpy as np
import pytest
from networks import network

import headwise
from headwise._io.files import atomic_path, check_unnamed, write_text

SOURCE = network(
    "Embedding(9, 4, true) MultiHeadAttention(2, 2, rope=true) GlobalAveragePooling1D() Output(2)",
    "(None,)",
    "train { epochs: 1 }",
)
TABLE = "text,label\ngood food,pos\nbad food,neg\n"


@pytest.fixture(autouse=True)
def _project(cli, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr("headwise._io.plots.plot_history", lambda history, title, path: write_text(path, title))
    Path("n.neural").write_text(SOURCE)
    Path("d.csv").write_text(TABLE)
    Path("project").mkdir()
    model = headwise.Model(SOURCE)
    model.train("d.csv")
    model.save("m")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("project/model.py", "export m --to torch -o project"),
        ("project/model.weights.npz", "export m --to keras -o project"),
        ("project/model.onnx", "export m --to onnx -o project"),
        ("out.weights.npz", "export m --to torch -o out.py"),
        ("out.vocabulary.json", "export m --to onnx -o out.onnx"),
        ("out.curves.png", "train n.neural --data d.csv -o out.safetensors"),
        ("attention.xlsx", "worksheet"),
        ("report.html", "inspect m --text good"),
    ],
)
def test_an_unnamed_file_is_replaced_only_if_it_is_ours_and_unchanged(cli, name, command):
    def is_refused():
        before = contents()
        message = cli(*command.split(), status=2).err
        return f"{Path(name)} exists" in message and "--force" in message and contents() == before

    Path(name).write_text("mine")
    assert is_refused()
    cli(*command.split(), "--force")
    assert Path(name).read_bytes() != b"mine"
    cli(*command.split())
    with Path(name).open("ab") as file:
        file.write(b"\n")
    assert is_refused()


def test_a_study_checks_each_of_its_files_before_it_trains(cli, monkeypatch):
    monkeypatch.setattr("headwise._lessons.study.train_all", lambda *_: pytest.fail("it began to train"))
    figures = (f"{name}.png" for name in ("heads", "positions", "maps", "lengths", "pruning"))
    for name in ("report.html", "results.json", "baseline.neural", "baseline.safetensors", "train.npz", *figures):
        Path("project", name).write_text("mine")
        assert name in cli("study", "--out", "project", status=2).err
        Path("project", name).unlink()


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(
    ("source", "name", "command"),
    [
        ("n.neural", "net.txt", "train n.neural --data d.csv -o net.txt"),
        ("d.csv", "out.png", "train n.neural --data d.csv -o out --plot out.png"),
        ("d.csv", "out.curves.png", "train n.neural --data d.csv -o out --force"),
        ("d.csv", "out.csv", "run m --data d.csv -o project/../out.csv"),
        ("m", "out.weights.npz", "export m --to torch -o out.py --force"),
        ("m", "out.onnx", "export m --to onnx -o out.onnx"),
        ("m", "out.csv", "heads m -o out.csv"),
        ("m", "out", "prune m --data d.csv --keep 1 -o out"),
        ("d.csv", "report.html", "inspect m --data d.csv --force"),
        ("d.csv", "attention.xlsx", "worksheet --input d.csv --force"),
        ("m", "out.xlsx", "worksheet --model m -o out.xlsx"),
        ("m", "project/config.json", "inspect project --text good -o m"),
    ],
)
def test_an_input_is_never_replaced(cli, link, source, name, command):
    link(Path(source).resolve(), name)
    before = contents()
    assert "is also an input" in cli(*command.split(), status=2).err
    assert contents() == before


def test_two_outputs_cannot_share_a_name(cli):
    arguments = ("train", "n.neural", "--data", "d.csv", "-o", "out.png", "--plot", "project/../out.png")
    assert "would both be written" in cli(*arguments, status=2).err


def test_the_python_functions_protect_the_same_files(monkeypatch):
    Path("v.csv").write_text(TABLE)
    Path("project/model.py").write_text("mine")
    os.link("d.csv", "d.xlsx")
    model, before = headwise.Model("n.neural"), contents()
    model.train("d.csv")
    monkeypatch.chdir("project")
    for write in (
        lambda: model.save("../n.neural"),
        lambda: model.save("../d.csv"),
        lambda: model.prune("../d.csv", keep=1).save("../n.neural"),
        lambda: model.train("../d.csv", checkpoint="../n.neural", force=True),
        lambda: model.train("../d.csv", validation="../v.csv", checkpoint="../v.csv"),
        lambda: headwise.write_worksheet("../d.xlsx", model=model),
    ):
        with pytest.raises(ValueError, match="is also an input"):
            write()
    with pytest.raises(ValueError, match="force=True"):
        model.export(".", to="torch")
    monkeypatch.chdir("..")
    assert contents() == before
    assert Path("project/model.py") in model.export("project", to="torch", force=True)


def test_a_named_file_is_replaced_and_a_saved_model_may_replace_itself(cli):
    Path("out.py").write_text("mine")
    cli("export", "m", "--to", "torch", "-o", "out.py")
    assert "def load" in Path("out.py").read_text()
    cli("train", "m", "--data", "d.csv", "-o", "m")
    model = headwise.Model("m")
    model.train("d.csv", checkpoint="m")
    model.save("m")
    assert len(headwise.Model("m").history) == 3


def test_an_unfinished_run_is_not_lost(cli):
    def interrupt(epoch):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        headwise.Model(SOURCE).train("d.csv", epochs=3, checkpoint="cut", on_epoch=interrupt)
    before = Path("cut").read_bytes()
    for start in ("n.neural", "cut"):
        message = cli("train", start, "--data", "d.csv", "-o", "cut", status=2).err
        assert "cut holds an unfinished run, at epoch 1 of 3" in message
    for resume, seed in ((False, 0), (True, 1)):
        with pytest.raises(ValueError, match="unfinished run"):
            headwise.Model(SOURCE, seed=seed).train("d.csv", checkpoint="cut", resume=resume)
    assert Path("cut").read_bytes() == before
    assert "epoch 3/3" in cli("train", "n.neural", "--data", "d.csv", "-o", "cut", "--resume").out
    Path("cut").write_bytes(before)
    assert "epoch 1/1" in cli("train", "n.neural", "--data", "d.csv", "-o", "cut", "--force").out


def test_a_run_that_stopped_early_is_finished():
    source = network("Dense(1)", "(1,)", "optimizer: SGD(0) train { epochs: 9, early_stopping: 1 }")
    for _ in range(2):
        assert len(headwise.Model(source).train(np.ones((2, 1)), np.ones(2), checkpoint="early")) == 2


def test_our_files_are_recognised_without_extended_attributes(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(os, "setxattr", unsupported, raising=False)
    write_text(Path("ours"), "text")
    check_unnamed(Path("ours"), force=False)
    Path("ours").write_text("edit")
    Path("copy").write_text("text")
    for name in ("ours", "copy"):
        with pytest.raises(ValueError, match="--force"):
            check_unnamed(Path(name), force=False)


def test_a_new_file_gets_the_mode_asked_for_and_an_old_one_keeps_its_own():
    def written_with(mode):
        with atomic_path(Path("file"), mode=mode) as draft:
            assert stat.S_IMODE(draft.stat().st_mode) == 0o600
            draft.write_text("text")
        return stat.S_IMODE(Path("file").stat().st_mode)

    assert written_with(0o400) == 0o400
    Path("file").chmod(0o640)
    assert written_with(0o666) == 0o640

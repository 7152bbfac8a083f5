import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from networks import EXAMPLES, FEATURES, graph_of, network, random_data
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import headwise

VERSION_1, VERSION_2, VERSION_3 = (Path(__file__).parents[1] / f"data/format_{n}.safetensors" for n in (1, 2, 3))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.safetensors"
    model = headwise.Model(FEATURES["shared_embedding"] + '# é😀 \x01"\\')
    model.train(random_data(model, 4), epochs=1, checkpoint=path)
    return path


def metadata_of(path):
    with safe_open(path, "np") as file:
        return file.metadata()


@pytest.mark.parametrize("name", [*FEATURES, "translator", "language_model"])
def test_a_saved_model_comes_back_whole(name, tmp_path):
    model = headwise.Model((EXAMPLES | FEATURES)[name], seed=2**63 - 1)
    data = random_data(model, 4)
    model.train(data, epochs=1, checkpoint=tmp_path / "a")
    loaded = headwise.Model.load(tmp_path / "a")
    assert (loaded.source, loaded.history, graph_of(loaded)) == (model.source, model.history, graph_of(model))
    assert loaded.summary()["layers"] == model.summary()["layers"]
    assert loaded.train(data, epochs=1) == model.train(data, epochs=1)
    assert (loaded.predict(data) == model.predict(data)).all()


def test_the_safetensors_library_reads_it_and_may_write_it_again(saved, tmp_path):
    model, arrays, metadata = headwise.Model.load(saved), load_file(saved), metadata_of(saved)
    for name, weight in model.get_weights().items():
        assert (arrays[name] == weight).all()
        assert arrays[f"optimizer.second.{name}"].shape == weight.shape
    assert (metadata["format_version"], metadata["source"]) == ("2", model.source)
    assert [node["heads"] for node in json.loads(metadata["graph"])["nodes"] if node["op"] == "attention"] == [2] * 5
    save_file(arrays, tmp_path / "again", metadata)
    assert headwise.Model.load(tmp_path / "again").history == model.history


def test_format_version_1_still_opens(tmp_path):
    """The file was written by the first release, and must never be written again."""
    model = headwise.Model.load(VERSION_1)
    assert (model.classes, len(model.history)) == (["bad", "good"], 30)
    np.testing.assert_allclose(model.predict_text("Not so good, café!"), [0.9961145, 0.0038855], atol=1e-6)
    (tmp_path / "more.csv").write_text("text,label\nso good,good\nnot good,bad\n")
    assert model.train(tmp_path / "more.csv", epochs=2)[-1]["loss"] == pytest.approx(0.00021827, rel=1e-3)


def test_format_version_1_keeps_its_letter_case_and_resumes(tmp_path):
    arrays, metadata = load_file(VERSION_1), metadata_of(VERSION_1)
    model = headwise.Model.load(VERSION_1)
    unknown = model.predict_text("unheard").tolist()
    assert model.predict_text("CAFÉ").tolist() == model.predict_text("café").tolist() != unknown
    assert model.predict_text("\N{LATIN SMALL LETTER LONG S}o").tolist() == unknown  # Unicode would fold it to "so".
    (tmp_path / "more.csv").write_text("text,label\nso good,good\nnot good,bad\n")
    assert len(model.train(tmp_path / "more.csv", resume=True, epochs=31, checkpoint=tmp_path / "on")) == 31
    assert load_file(tmp_path / "on").keys() == arrays.keys()
    assert (
        json.loads(metadata_of(tmp_path / "on")["vocabulary"])["source"] == json.loads(metadata["vocabulary"])["source"]
    )


def test_format_version_2_still_opens(tmp_path):
    """The file must never be written again."""
    model, data = headwise.Model.load(VERSION_2), tmp_path / "data.csv"
    data.write_text("stars,note,review\n,,BUNĂ ȘTIINȚĂ\n", encoding="utf-8")
    np.testing.assert_allclose(model.predict(data), [[0.0757013, 0.9242986]], atol=1e-6)
    data.write_text("stars,review\ngood,Bună știință\nbad,Știință rea\ngood,so good\n", encoding="utf-8")
    with pytest.raises(ValueError, match=r"other data, reviews\.csv"):
        model.train(data, resume=True, epochs=12)
    data.write_text(data.read_text(encoding="utf-8") + "bad,not so good\n", encoding="utf-8")
    assert model.train(data, resume=True, epochs=12)[-1]["loss"] == pytest.approx(0.203905, rel=1e-3)


def test_format_version_3_still_opens():
    """The file must never be written again. It has a tagger's words, class weights, and its best and last weights."""
    model = headwise.Model.load(VERSION_3)
    np.testing.assert_allclose(model.predict(["to Știință"])[0, :, 0], [0.5888902, 0.6569793], atol=1e-6)
    data, validation = (
        (["Good day to Știință", "so don't"], ["O O O NAME", "O O"]),
        (["Good day to so"], ["O NAME O O"]),
    )
    last = model.train(data, validation=validation, resume=True, epochs=8)[-1]
    assert (last["loss"], last["validation_loss"]) == pytest.approx((0.00711246, 2.163487), rel=1e-3)
    assert metadata_of(VERSION_3)["format_version"] == "3"


@given(st.data())
def test_any_damage_gets_a_clear_error(saved, data):
    content = bytearray(saved.read_bytes())
    at = data.draw(st.integers(0, len(content) - 1))
    if data.draw(st.booleans()):
        del content[at:]
    else:
        content[at] ^= data.draw(st.sampled_from([1, 4, 16, 64, 128]))
    damaged = saved.with_name("damaged.safetensors")
    damaged.write_bytes(content)
    with pytest.raises(
        ValueError, match=r"damaged.safetensors (is damaged|is a safetensors file, but|has format version)"
    ):
        headwise.Model.load(damaged)


@given(st.data())
def test_an_edited_graph_is_checked(saved, data):
    metadata = metadata_of(saved)
    graph = json.loads(metadata["graph"])
    node = data.draw(st.sampled_from(graph["nodes"]))
    key = data.draw(st.sampled_from(sorted(node)))
    other = data.draw(st.sampled_from(graph["nodes"])).get(key)
    node[key] = data.draw(st.sampled_from([other, None, -1, 10**6, [], [0], [99], [None], "Input"]))
    save_file(load_file(saved), saved.with_name("edited"), metadata | {"graph": json.dumps(graph)})
    with pytest.raises(ValueError, match="is damaged"):
        headwise.Model.load(saved.with_name("edited"))


@pytest.mark.parametrize("inputs", [[99], [-1], [None], [], "0"])
def test_a_broken_graph_is_refused_before_its_checksum(saved, inputs):
    metadata = metadata_of(saved)
    graph = json.loads(metadata["graph"])
    assert graph["nodes"][-1]["inputs"]
    graph["nodes"][-1]["inputs"] = inputs
    save_file(load_file(saved), saved.with_name("edited"), metadata | {"graph": json.dumps(graph)})
    with pytest.raises(ValueError, match=r"is damaged(?!.*checksum)"):
        headwise.Model.load(saved.with_name("edited"))


def test_other_files_are_named_for_what_they_are(saved, tmp_path):
    save_file({"w": np.ones(2)}, tmp_path / "foreign")
    save_file(load_file(saved), tmp_path / "newer", metadata_of(saved) | {"format_version": "4"})
    for name, message in (("foreign", "not a Headwise model"), ("newer", "format version 4.*upgrade")):
        with pytest.raises(ValueError, match=message):
            headwise.Model.load(tmp_path / name)
    with pytest.raises(FileNotFoundError):
        headwise.Model.load(tmp_path / "absent")
    with pytest.raises(IsADirectoryError):
        headwise.Model.load(tmp_path)
    with pytest.raises(ValueError, match="holds the network N, not M"):
        headwise.Model.load(saved, network="M")


def test_saving_follows_a_link_keeps_the_mode_and_leaves_nothing_else(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    headwise.Model(network("Dense(2)")).save(tmp_path / "link")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "real"]
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").stat().st_mode & 0o777 == 0o600
    assert headwise.Model(tmp_path / "real").summary()["parameters"] == 34

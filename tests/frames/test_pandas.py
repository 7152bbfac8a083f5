"""pandas' columns and frames as a model's data. `make test-recipes` installs pandas apart from `.venv`."""

import pandas as pd

import headwise

CLASSIFIER = "network N { input: (None,) layers: Embedding(30, 8, true) GlobalAveragePooling1D() Output(2) }"
LINE = "network N { input: (2,) layers: Dense(1) }"


def trained(source, *data):
    model = headwise.Model(source)
    model.train(*data, epochs=2)
    return model


def test_columns_and_frames_of_text_give_what_their_csv_gives(tmp_path):
    columns = {"id": [5, 6, 7], "review": ["Good, très good", "bad day", "so so"], "label": ["pos", "neg", "pos"]}
    frame, path = pd.DataFrame(columns, index=[9, 3, 1]), tmp_path / "d.csv"
    frame.to_csv(path, index=False)
    expected = trained(CLASSIFIER, path)
    typed = (frame.review.astype("string"), frame.label.astype("category"))
    for data in [(frame,), typed, (frame[["review"]], frame[["label"]]), (frame.review, frame.label == "pos")]:
        assert trained(CLASSIFIER, *data).history == expected.history
        assert (expected.predict(data[0]) == expected.predict(path)).all()
    assert (expected.predict(pd.Series([pd.NA, "so", float("nan")])) == expected.predict(["", "so", ""])).all()


def test_a_frame_of_numbers_is_read_by_the_names_that_the_model_remembers():
    frame = pd.DataFrame({"a": [1.5, 2], "b": [1.234, 0], "price": [1, 2]})
    model = trained(LINE, frame)
    assert model.history == trained(LINE, frame[["a", "b"]], frame.price).history
    assert (model.predict(frame[["b", "a"]]) == model.predict(frame.to_numpy()[:, :2])).all()

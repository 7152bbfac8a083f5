"""The inspector's page and the study's report, in a real browser."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from networks import EXAMPLE_FOLDER
from playwright.sync_api import expect, sync_playwright
from small_models import built, save_tokenizer
from support import require_program
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import headwise
from headwise._inspect.tokens import token_labels
from headwise._lessons.study import reasons
from headwise._lessons.study.findings import _is_lower, findings

HOSTILE = [
    "</script><script>document.title='x'</script>",
    "<!--",
    "<img src=//example.invalid/x>",
    "{{ 7*7 }}",
    '"\\\n',
    "é😀",
]


@pytest.fixture(scope="module")
def browser():
    path = require_program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    """Opens a file. The test fails on a console error, or on a request for anything else."""
    page, faults, opened = browser.new_page(viewport={"width": 1500, "height": 950}, offline=True), [], []
    page.on("console", lambda message: message.type in ("error", "warning") and faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on(
        "request", lambda r: r.url not in opened and not r.url.startswith(("data:", "blob:")) and faults.append(r.url)
    )

    def go(path, ready="body[data-ready]", width=1500, link=""):
        opened.append(Path(path).resolve().as_uri())
        page.set_viewport_size({"width": width, "height": 950})
        page.goto(opened[-1] + link)
        page.wait_for_selector(ready)
        return page

    yield go
    page.close()
    assert faults == []


WIDTHS = pytest.mark.parametrize("width", [1500, 360], ids=["desktop", "phone"])


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")


def shifted(length, *shifts):
    """Captures a head for each shift, which puts 0.9 of its weight that many tokens back."""
    q = np.stack([np.roll(np.eye(length), -shift, 1) for shift in shifts]) * np.log(9 * (length - 1))
    with headwise.capture(None) as seen:
        headwise.attention(q, np.eye(length), np.eye(length), scale=1)
    return seen


def test_tokens_stay_text_and_the_page_works_by_mouse_and_keyboard(visit, tmp_path):
    shifted(6, 0, 2, 1).report(tmp_path / "a.html", tokens=HOSTILE, title="<b>&</title>")
    page = visit(tmp_path / "a.html")
    assert page.title() == page.text_content("h1") == "<b>&</title>"
    assert page.locator("#key-text span").all_text_contents() == [token.replace("\n", "↵") for token in HOSTILE]
    assert page.locator("#pooled-notice").count() == 0

    page.keyboard.press("Tab")
    page.keyboard.type("prev")
    expect(page.locator("#head-title")).to_contain_text("Layer 0, head 2")
    for key in ("Tab", "Tab", "Tab", "Tab", "End", "Home", "Tab", "Tab", "ArrowUp"):
        page.keyboard.press(key)
    expect(page.locator("#map")).to_be_focused()
    expect(page.locator("#readout")).to_contain_text(f"“{HOSTILE[2]}” (2) → ")
    page.locator("#key-text span").nth(5).click()
    expect(page.locator("#readout")).to_contain_text("(4): 0.900")
    assert page.locator("#key-text span").nth(4).evaluate("span => span.style.backgroundColor") == "rgb(0, 114, 178)"
    box = page.locator("#map").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.2, box["y"] + box["height"] * 0.2)
    expect(page.locator("#readout")).to_have_text(f"“{HOSTILE[0]}” (0) → “{HOSTILE[0]}” (0): 0.0200")


def test_a_long_text_keeps_its_largest_weights_and_the_chosen_heads(visit, tmp_path):
    shifted(300, 7, 1).report(tmp_path / "a.html", heads=[(0, 1)])
    page = visit(tmp_path / "a.html")
    expect(page.locator("#pooled-notice")).to_contain_text("32 largest weights")
    expect(page.locator("#readout")).to_have_text("“150” (150) → “143” (143): 0.900")
    for key in ("+", "+", "ArrowRight"):
        page.press("#map", key)
    expect(page.locator("#readout")).to_contain_text("(144): at most 0.00033")
    page.locator("#heads > div").nth(1).click()
    expect(page.locator("#readout")).to_contain_text("(149): 0.900")
    page.press("#map", "ArrowRight")
    expect(page.locator("#readout")).to_contain_text("(150): 0.00033")


def test_it_shows_in_a_notebook_with_a_picture(visit, tmp_path):
    frame = shifted(17, 1).report(image=np.zeros((8, 8, 3)))._repr_html_()
    (tmp_path / "notebook.html").write_text(
        f'<!doctype html><meta charset="utf-8"><link rel="icon" href="data:,">{frame}'
    )
    inner = visit(tmp_path / "notebook.html", "iframe").frame_locator("iframe")
    expect(inner.locator("body[data-ready] #key-text .patches span")).to_have_count(16)


@WIDTHS
def test_the_grid_the_mean_the_link_and_the_switch(visit, tmp_path, width):
    shifted(6, 0, 2, 1).report(tmp_path / "a.html", tokens=list("abcdef"))
    page = visit(tmp_path / "a.html", width=width, link="#0.1")
    expect(page.locator("#readout")).to_have_text("“d” (3) → “b” (1): 0.900")
    assert page.locator("#legend-ticks span").all_text_contents() == ["0", "0.25", "0.5", "0.75", "1"]
    page.select_option("#sort", "previous")
    cells = page.locator("#grid button")
    assert cells.evaluate_all("all => all.map(cell => cell.title)")[2:] == ["0.2: 0.750", "0.mean: 0.261"]
    assert cells.nth(2).evaluate("cell => cell.style.backgroundColor") == "rgb(253, 231, 36)"
    cells.nth(2).click()
    page.keyboard.press("ArrowRight")
    expect(page.locator("#head-title")).to_contain_text("Layer 0, mean over heads")
    expect(page.locator("#readout")).to_contain_text("0.313")
    assert page.url.endswith("#0.mean") and page.get_attribute("#link", "href") == "#0.mean"

    page.evaluate("location.hash = '#0.2'")
    expect(page.locator("#head-title")).to_contain_text("head 2")
    page.locator("#key-text span").nth(1).click()
    expect(page.locator("#readout")).to_have_text("“b” (1) → “a” (0): 0.900")
    expect(page.locator("#rollout-title")).to_have_text("What reaches “a” (0)")
    expect(page.locator("#rollout-text span").first).to_have_attribute("title", "0.657")
    page.check("#hide-first")
    expect(page.locator("#readout")).to_have_text("“b” (1) → “b” (1): 0.0200")
    expect(page.locator("#rollout-text span").last).to_have_css("background-color", "rgb(0, 114, 178)")
    assert fits(page)


def test_a_pair_in_word_pieces_with_its_separators_hidden(visit, tmp_path):
    tokens = ["[CLS]", "the", "un", "##tied", "?", "[SEP]", "a", "dog", "[SEP]"]
    shifted(9, 1).report(tmp_path / "a.html", tokens=tokens)
    page = visit(tmp_path / "a.html")
    halves = page.locator("#key-text .half").all_text_contents()
    assert halves == ["First text[CLS] the untied? [SEP]", "Second texta dog [SEP]"]
    page.locator("#key-text span").nth(7).click()
    page.get_by_label("[SEP]").check()
    titles = "all => all.map(span => span.title)"
    expect(page.locator("#key-text span").last).to_have_attribute("title", "")
    assert page.locator("#key-text span").evaluate_all(titles)[4:] == ["0.0125", "", "0.900", "0.0125", ""]


def test_word_pieces_are_spaced_as_in_the_text(visit, cli):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "didn", "'", "t", "(", ")", "3", ".", "##5", "?"]
    transformers.BertTokenizer(vocab={piece: n for n, piece in enumerate(pieces)}).save_pretrained("bert")
    built("bert", "eager").save_pretrained("bert")
    cli("inspect", "bert", "--text", "didn't ?", "--text", "(3.35) t", "-o", "a.html")
    halves = visit("a.html").locator("#key-text .half").all_text_contents()
    assert halves == ["First text[CLS] didn't ? [SEP]", "Second text(3.35) t [SEP]"]
    with pytest.raises(ValueError, match="a start and an end for 3 tokens"):
        shifted(3, 1).report(offsets=[[(0, 1)] * 3])


@pytest.mark.parametrize("is_byte_level", [True, False], ids=["byte-level", "byte fallback"])
def test_a_character_that_spans_tokens_shows_in_the_first(is_byte_level):
    pieces = ["a", "Ġä½", "łå", "¥½"] if is_byte_level else ["a", "<0xE4>", "<0xBD>", "<0xA0>"]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    tokenizer.decoder = decoders.ByteLevel() if is_byte_level else decoders.ByteFallback()
    labels = token_labels(transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer), [0, 1, 2, 3, 0, 1])
    assert labels == (
        ["a", " 你", "⋯好", "⋯", "a", r" \xe4\xbd"] if is_byte_level else ["a", "你", "⋯", "⋯", "a", r"\xe4"]
    )


@pytest.mark.parametrize("tokens", [["a", "مر", "##حبا", "بك", "b"], ["a", " مر", "حبا", " بك", " b"]])
def test_arabic_runs_from_right_to_left(visit, tmp_path, tokens):
    shifted(5, 1).report(tmp_path / "a.html", tokens=tokens)
    spans = visit(tmp_path / "a.html").locator("#key-text span")
    rights = spans.evaluate_all("all => all.map(span => span.getBoundingClientRect().right)")
    assert np.argsort(rights).tolist() == [0, 3, 2, 1, 4]


def test_a_padded_sample_opens_at_a_real_token(visit, tmp_path):
    with headwise.capture(None) as seen:
        headwise.attention(*np.zeros((3, 1, 20, 4)), mask=np.arange(20) >= 15)
    seen.report(tmp_path / "a.html")
    page = visit(tmp_path / "a.html")
    expect(page.locator("#readout")).to_have_text("“17” (17) → “15” (15): 0.200")


def test_a_figure_spells_out_what_its_font_lacks(tmp_path):
    figure = shifted(3, 1).report(tmp_path / "a.png", tokens=["你", "⋯", "é\n"], heads=[(0, 0)])
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == [r"\u4f60", "⋯", "é↵"]


def test_a_picture_keeps_its_shape(visit, tmp_path):
    seen, image = shifted(17, 1), np.zeros((8, 16, 3))
    seen.report(tmp_path / "a.html", image=image)
    boxes = [x.bounding_box() for x in visit(tmp_path / "a.html").locator(".pictures > *").all()]
    assert [box["width"] / box["height"] for box in boxes] == pytest.approx([2] * 3, abs=0.02)
    figure = seen.report(tmp_path / "a.png", image=image, rollout=True)
    assert [x.get_extent() for x in figure.axes[1].images] == [[0, 672, 336, 0]] * 2


def test_statistics_are_a_table_in_a_notebook(visit, tmp_path):
    table = shifted(6, 0, 1).stats()
    table[0] |= {"name": HOSTILE[0], "part": "decoder"}
    (tmp_path / "a.html").write_text(f'<!doctype html><link rel="icon" href="data:,">{table._repr_html_()}')
    page = visit(tmp_path / "a.html", "table")
    head, *rows = (row.locator("th, td").all_text_contents() for row in page.locator("tr").all())
    assert head[:5] == ["layer", "head", "name", "part", "entropy"] and "received" not in head
    assert [row[2:4] for row in rows] == [["call 0", "encoder"], [HOSTILE[0], "decoder"]]
    assert rows[1][head.index("same")] == "0.900"


def test_the_mean_of_long_maps_says_that_it_is_a_bound(visit, tmp_path):
    shifted(300, 7, 1).report(tmp_path / "a.html")
    expect(visit(tmp_path / "a.html", link="#0.mean").locator("#readout")).to_contain_text("at least 0.450")


@WIDTHS
def test_rollout_over_a_picture(visit, tmp_path, width):
    shifted(17, 1).report(tmp_path / "a.html", image=np.zeros((8, 8, 3)), position=6)
    page = visit(tmp_path / "a.html", width=width)
    shares = page.locator("#rollout .patches span").evaluate_all("all => all.map(patch => +patch.title.split(': ')[1])")
    assert shares[3:7] == [0.00313, 0.45, 0.503, 0.00313] and fits(page)
    expect(page.locator("#rollout-title")).to_have_text("What reaches “row 1, col 1” (6)")
    for patch, colour in ((5, "253, 231, 36"), (0, "68, 1, 84")):
        expect(page.locator("#rollout .patches span").nth(patch)).to_have_css(
            "background-color", f"rgba({colour}, 0.7)"
        )


@pytest.fixture
def _whisper(cli):
    sizes = {
        f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(vocab_size=50, d_model=8, max_source_positions=100, **sizes, **ids)
    transformers.WhisperForConditionalGeneration(config).save_pretrained("whisper")
    transformers.WhisperFeatureExtractor(chunk_length=2).save_pretrained("whisper")
    save_tokenizer("whisper")
    soundfile.write("a.wav", np.sin(np.arange(44100)[:, None] * [0.05, 0.07]) / 2, 44100)


@WIDTHS
@pytest.mark.usefixtures("_whisper")
def test_rollout_along_a_sound(visit, cli, width):
    command = ["inspect", "whisper", "--audio", "a.wav", "--target", "w1 w5 w6"]
    printed = json.loads(cli(*command, "--rollout", "--json", "-o", "a.html").out)
    shares, received = np.array(printed["rollout"]), np.array(printed["heads"][0]["received"])
    assert received.sum() == pytest.approx(50, abs=0.01)  # Only the clip's frames count as queries.
    assert (len(shares), shares.sum()) == (100, pytest.approx(0.75))
    page = visit("a.html", width=width)
    expect(page.locator("#stats")).to_contain_text(f"padding silence{received[50:].sum() / 50:.3f}")
    row = page.locator("#key-text span").evaluate_all("all => all.map(frame => +frame.title.split(': ')[1])")
    assert sum(row) == pytest.approx(received[:50].sum() / 50, abs=0.02)
    expect(page.locator("#rollout-title")).to_have_text("What reaches “w6” (2)")
    expect(page.locator("#rollout-note")).to_contain_text(f"{shares[50:].sum() / 0.75:.0%} falls on the silence")
    assert page.locator("#rollout-sound span").all_text_contents()[::5] == ["0 s", "1 s"]
    assert page.locator("#key-text span").all_text_contents()[49:] == ["0.98 s"] and fits(page)


@pytest.mark.usefixtures("_whisper")
def test_a_capture_that_is_given_the_sound_has_the_commands_statistics(cli):
    samples = np.sin(np.arange(11111, dtype=np.float32) / 9)
    soundfile.write("b.wav", samples, 16000, "FLOAT")
    printed = json.loads(cli("inspect", "whisper", "--audio", "b.wav", "--target", "w1", "--json").out)["heads"]
    encoder = transformers.WhisperModel.from_pretrained("whisper", attn_implementation="headwise").encoder
    features = transformers.WhisperFeatureExtractor(chunk_length=2)(samples, sampling_rate=16000, return_tensors="pt")
    with torch.no_grad(), headwise.capture(encoder) as seen:
        encoder(features.input_features)
    assert seen.stats()[0]["received"].sum() == pytest.approx(100)
    for audio in ("b.wav", (samples, 16000)):
        received = seen.stats(audio=audio)[0]["received"]
        assert received.sum() == pytest.approx(35)
        np.testing.assert_allclose(received, printed[0]["received"], atol=1e-4)


@pytest.mark.usefixtures("_whisper")
def test_a_speech_model_says_what_it_takes(cli):
    assert "whisper takes audio; give it --audio" in cli("inspect", "whisper", "--text", "hello", status=2).err
    assert "reads text, and whisper takes audio" in cli("heads", "whisper", status=2).err
    Path("b.wav").write_text("no sound")
    assert "b.wav cannot be read as WAV" in cli("inspect", "whisper", "--audio", "b.wav", status=2).err


@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("SVG", b"<?xml"), ("pdf", b"%PDF")])
def test_figures(tmp_path, suffix, start):
    seen, path, tokens = shifted(5, 1, 2), tmp_path / f"a.{suffix}", ["$a^$", "\n", "b", "c", "d"]
    (axes, _) = seen.report(path, heads=[(0, 1)], tokens=tokens).axes
    assert path.read_bytes().startswith(start) and b"/Type3" not in path.read_bytes()
    np.testing.assert_allclose(axes.images[0].get_array(), seen.weights(0)[1], atol=1e-6)
    assert [label.get_text() for label in axes.get_xticklabels()] == ["$a^$", "↵", "b", "c", "d"]
    for options in ({}, {"tokens": tokens}, {"image": np.ones((4, 4, 3))}, {"audio": (np.ones(80), 1000)}):
        path.unlink()
        seen.report(path, rollout=bool(options), **options)
        assert path.read_bytes().startswith(start)


def test_inspect_an_encoder_decoder_of_ours(visit, cli):
    Path("pairs.csv").write_text("source,target\n" + "good day,guten Tag\n" * 200)
    cli("train", EXAMPLE_FOLDER / "translator.neural", "--data", "pairs.csv", "-o", "m", "--epochs", 12)
    assert " kB)" in cli("inspect", "m", "--text", "good day").out
    page = visit("report.html")
    for headings in ("#grid th[scope=rowgroup]", "#heads h3"):
        assert page.locator(headings).all_text_contents() == ["Encoder", "Decoder", "Cross-attention"]
    page.locator("#heads > div").nth(12).click()
    page.locator("#grid [aria-pressed=true]").press("ArrowDown")
    expect(page.locator("#head-title")).to_contain_text("Layer 3, head 0")
    expect(page.locator("#head-title")).to_contain_text("cross-attention")
    assert page.locator("#query-text span").all_text_contents() == ["<start>", "guten", "Tag"]
    assert page.locator("#key-text span").all_text_contents() == ["good", "day"]
    stats = json.loads(cli("inspect", "m", "--data", "pairs.csv", "--sample", 3, "--json").out)
    assert (stats["tokens"], len(stats["heads"])) == (["good", "day"], 24)
    assert "no head 9 in layer 0" in cli("inspect", "m", "--text", "day", "--heads", "0.9", status=2).err
    for command in ("inspect", "run"):
        assert "takes one" in cli(command, "m", "--text", "good", "--text", "day", status=2).err


def test_inspect_a_transformers_folder(cli):
    words = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("tiny")
    config = transformers.GPT2Config(vocab_size=3, n_positions=4, n_embd=8, n_layer=2, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    printed = cli("inspect", "tiny", "--text", "a b a c b", "--json", "-o", "page.html")
    stats = json.loads(printed.out)
    assert "is cut to the model's 4" in printed.err
    assert stats["tokens"] == ["a", "b", "a", "?"]
    assert [(head["layer"], head["head"], head["next"]) for head in stats["heads"]] == [
        (0, 0, 0),
        (0, 1, 0),
        (1, 0, 0),
        (1, 1, 0),
    ]
    assert Path("page.html").exists()
    for name, start in (("fig.png", b"\x89PNG"), ("stats.csv", b"layer,head,name,entropy")):
        cli("inspect", "tiny", "--text", "a b", "-o", name)
        assert Path(name).read_bytes().startswith(start)
    assert "cannot load it" in cli("inspect", "./absent/folder", "--text", "a", status=2).err


def test_inspect_a_pair_of_texts(cli):
    vocabulary = {token: n for n, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"])}
    tokenizer, model = transformers.BertTokenizer(vocab=vocabulary), built("bert", "eager")
    tokenizer.save_pretrained("bert")
    model.save_pretrained("bert")
    Path("passage.txt").write_text("b b a")
    maps = model(**tokenizer("a [SEP] b", "b b a", return_tensors="pt"), output_attentions=True).attentions
    for second in (["--text", "b b a"], ["--text-file", "passage.txt"]):
        found = json.loads(cli("inspect", "bert", "--text", "a [SEP] b", *second, "--json", "-o", "a.html").out)
        assert found["tokens"][found["second_text_start"] :] == ["b", "b", "a", "[SEP]"]
        np.testing.assert_allclose(found["heads"][-1]["received"], maps[-1][0, -1].sum(0).detach(), atol=1e-4)
        assert '"second": 5' in Path("a.html").read_text()
    assert "3 texts are given" in cli("inspect", "bert", *["--text", "a"] * 3, status=2).err
    assert "second text has no tokens" in cli("inspect", "bert", "--text", "a", "--text", "", status=2).err
    assert "no separator" not in cli("inspect", "bert", *["--text", "a"] * 2, "--json").err
    built("gpt2", "eager").save_pretrained("gpt2")
    save_tokenizer("gpt2")
    assert "no separator for a pair" in cli("inspect", "gpt2", *["--text", "w5"] * 2, "--json").err


@pytest.mark.slow
def test_the_study(visit, cli, monkeypatch):
    grids = []
    monkeypatch.setattr("headwise._lessons.study.findings", lambda grid: grids.append(grid) or findings(grid))
    cli("study", "--out", "my study", "--heads", "4,8", "--lengths", 10, "--lengths", 20, "--epochs", 2, "--seeds", 1)
    results = json.loads(Path("my study/results.json").read_text())
    runs = {(run["heads"], run["length"], run["positions"]): run for run in results["runs"]}
    assert list(runs) == [(4, 20, True), (8, 20, True), (4, 20, False), (4, 10, True)]
    assert {run["parameters"] for run in runs.values()} == {36_052}
    assert runs[4, 20, True]["test_accuracy"] > 0.99 and runs[4, 20, False]["test_accuracy"] < 0.3
    assert runs[4, 20, False]["steps_to_99"] is None and len(runs[4, 20, True]["curve"]) > 20
    page = visit("my study/report.html", "#findings")
    assert page.locator(".verdict").all_text_contents() == [finding["verdict"] for finding in results["findings"]]
    failed = [finding["why"] for finding in results["findings"] if finding["verdict"] == "not held"]
    assert failed and page.locator(".why").all_text_contents() == [f"Why: {why}" for why in failed]
    assert any("4 of size 16, 16,384; 8 of size 8, 16,384" in why for why in failed)
    public = [x for name, x in vars(reasons).items() if name[0] != "_"]  # Those of the claims that held, too.
    texts = [x(grids[0]) for x in public if getattr(x, "__module__", "") == reasons.__name__]
    assert len(texts) >= len(set(failed))
    for text in texts:
        assert re.search(r"\d", text) and not re.search(r"\b(nan|inf)\b", text), text
    assert fits(page) and fits(visit("my study/report.html", "#findings", width=360))
    assert page.locator("img").evaluate_all("all => all.map(image => image.naturalWidth > 0)") == [True] * 5
    for command in page.text_content("#commands").splitlines():
        cli(*shlex.split(command)[1:])
    assert visit("my study/baseline.html").locator("#heads > div").count() == 4
    assert "divide the model's width" in cli("study", "--out", "other", "--heads", 3, status=2).err


@pytest.mark.parametrize(
    ("first", "second", "verdict"),
    [
        ([1, 2], [8, 9], "held"),
        ([8, 9], [1, 2], "not held"),
        ([5, 5], [5, 6], "not held"),
        ([1, 9], [4, 12], "unclear"),
        ([1], [np.inf], "held"),
        ([np.inf], [np.inf], "unclear"),
    ],
)
def test_a_verdict_follows_the_runs(first, second, verdict):
    assert _is_lower([(first, second)], float, 1) == verdict

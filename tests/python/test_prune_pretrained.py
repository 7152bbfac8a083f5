"""Pruning transformers' models. The reference is the stock model, with zeros in the removed heads' outputs."""

import copy
import json
import pickle
from contextlib import contextmanager
from pathlib import Path

import onnxruntime
import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file
from small_models import SIZES, built, save_tokenizer, saved
from torch.testing import assert_close

import headwise
import headwise.transformers
from headwise._diagnostics.prune_trial import curve, folder
from headwise.transformers import _compat
from headwise.transformers._prune.layout import count_heads
from headwise.transformers._prune.ranking import outputs_of

KEY = "headwise_pruned_heads"
TEXT = SIZES | {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
GROUPED = TEXT | {"num_key_value_heads": 2}
#: The class, its config, and how the names of its output projections end.
FAMILIES = {
    "bert": ("BertForSequenceClassification", TEXT, "attention.output.dense"),
    "distilbert": ("DistilBertForMaskedLM", TEXT | {"hidden_dim": 16}, "out_lin"),
    "gpt2": ("GPT2LMHeadModel", TEXT | {"n_positions": 32}, "attn.c_proj"),
    "llama": ("LlamaForCausalLM", GROUPED | {"attention_bias": True, "tie_word_embeddings": True}, "o_proj"),
    "qwen3": ("Qwen3ForCausalLM", GROUPED | {"head_dim": 16}, "o_proj"),
    "vit": (
        "ViTForImageClassification",
        SIZES | {"image_size": 16, "patch_size": 8},
        ("o_proj", "attention.output.dense"),
    ),
}


def make(name, settings, implementation="eager"):
    kind = getattr(hf, name)
    model = kind(kind.config_class(**settings, attn_implementation=implementation)).eval()
    for key, x in model.named_parameters():
        if key.endswith("bias"):
            x.data.normal_(0, 0.2)
    return model


def family(name, implementation="eager"):
    return make(*FAMILIES[name][:2], implementation)


def batch_for(model):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(3, 3, 16, 16)}
    mask = (torch.arange(7) < torch.tensor([[7], [3], [5]])).long()
    return {"input_ids": torch.randint(1, 50, (3, 7)) * mask, "attention_mask": mask}


def logits(model, batch):
    result = model(**batch).logits
    return result[batch["attention_mask"].bool()] if result.dim() == 3 else result


def silenced(model, name, removed):
    model = copy.deepcopy(model)
    outputs = [x for path, x in model.named_modules() if path.endswith(FAMILIES[name][2])]
    for output, heads in zip(outputs, removed, strict=True):
        weight = output.weight.data if name == "gpt2" else output.weight.data.T
        weight.unflatten(0, (4, -1))[heads] = 0
    return model


def load(model, path, **options):
    return type(model).from_pretrained(path, attn_implementation="headwise", **options)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_copy_and_its_folder_are_the_model_with_those_heads_silenced(name, tmp_path):
    model = family(name)
    batch, before = batch_for(model), copy.deepcopy(model.state_dict())
    smaller = headwise.prune(model, iter([batch]), keep=6 if name in ("llama", "qwen3") else 3)
    removed = getattr(smaller.config, KEY)
    assert sum(map(len, removed)) == (2 if name in ("llama", "qwen3") else 5) and max(map(len, removed)) < 4
    expected = logits(silenced(model, name, removed), batch)
    assert (expected - logits(model, batch)).abs().max() > 1e-3
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not hasattr(model.config, KEY) and all(x.grad is None for x in model.parameters())
    assert {x.data_ptr() for x in model.parameters()}.isdisjoint(x.data_ptr() for x in smaller.parameters())

    smaller.save_pretrained(tmp_path)
    stock, ours = type(model).from_pretrained(tmp_path), load(model, tmp_path)
    assert ours.num_parameters() == smaller.num_parameters() < stock.num_parameters() == model.num_parameters()
    for other in (smaller, stock, ours, pickle.loads(pickle.dumps(ours))):
        assert_close(logits(other, batch), expected, rtol=1e-4, atol=1e-5)
    backbone = hf.AutoModel.from_pretrained(tmp_path, attn_implementation="headwise")
    assert count_heads(backbone) == count_heads(smaller)


@pytest.mark.parametrize("has_labels", [True, False])
def test_the_heads_that_go_are_those_that_hardly_count(has_labels):
    model, weak = family("bert"), [[0, 2], [3]]
    for layer, heads in zip(model.bert.encoder.layer, weak, strict=True):
        layer.attention.output.dense.weight.data.view(32, 4, 8)[:, heads] *= 1e-3
    batches = [batch_for(model) | ({"labels": torch.tensor([0, 1, 1])} if has_labels else {}) for _ in range(2)]
    with torch.inference_mode():
        smaller = headwise.prune(model.train(), batches, keep=5)
    assert getattr(smaller.config, KEY) == weak and smaller.training and model.training


def test_fine_tuning_saving_and_pruning_again(tmp_path):
    model = family("gpt2").bfloat16()
    batch = batch_for(model)
    headwise.prune(model, [batch], keep=6).save_pretrained(tmp_path / "first")
    assert {x.dtype for x in load_file(tmp_path / "first/model.safetensors").values()} == {torch.bfloat16}
    tuned = load(model, tmp_path / "first", dtype=torch.float32)
    tuned(**batch, labels=batch["input_ids"]).loss.backward()
    assert all(x.grad is not None for x in tuned.parameters())
    torch.optim.SGD(tuned.parameters(), 0.1).step()
    tuned.save_pretrained(tmp_path / "second", state_dict=tuned.state_dict())
    stock = type(model).from_pretrained(tmp_path / "second")
    assert_close(logits(stock, batch), logits(tuned, batch), rtol=1e-4, atol=1e-5)

    resumed = load(model, tmp_path / "first", dtype=torch.float32)
    resumed.load_state_dict(stock.state_dict())  # As `Trainer` resumes.
    assert_close(resumed.state_dict(), tuned.state_dict(), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="size mismatch"):
        resumed.load_state_dict(model.state_dict())

    for start in (tuned, stock):
        again = headwise.prune(start, [batch], keep=4)
        removed = getattr(again.config, KEY)
        assert sum(map(len, removed)) == 4
        assert all(set(old) <= set(new) for old, new in zip(getattr(tuned.config, KEY), removed, strict=True))
        assert_close(logits(again, batch), logits(silenced(stock, "gpt2", removed), batch), rtol=1e-4, atol=1e-5)
        with pytest.raises(ValueError, match="expected 2 to 6"):
            headwise.prune(start, [batch], keep=7)


@pytest.mark.usefixtures("fresh_warnings")
def test_a_revived_head_stays_and_so_does_one_of_a_layer_of_zeros(tmp_path):
    model = family("bert")
    for layer in model.bert.encoder.layer:
        for x in (*layer.attention.self.parameters(), layer.attention.output.dense.weight):
            x.data.zero_()
    model.bert.encoder.layer[1].attention.output.dense.weight.data[5, 17] = 1
    model.bert.encoder.layer[1].attention.self.value.bias.data[17] = 1
    setattr(model.config, KEY, [[0, 1, 2, 3], [1, 2]])
    model.save_pretrained(tmp_path)
    with pytest.warns(headwise.FallbackWarning, match="1 of them .* no longer zeros"):
        ours, _ = load(model, tmp_path, output_loading_info=True)
    assert getattr(ours.config, KEY) == [[1, 2, 3], [1]]
    batch = batch_for(model)
    assert_close(logits(ours, batch), logits(model, batch))


@pytest.mark.usefixtures("known_memory")
def test_generation_with_each_cache():
    model = family("llama", "headwise")
    prompt = torch.randint(1, 50, (1, 6))
    smaller = headwise.prune(model, [{"input_ids": prompt, "labels": prompt}], keep=5)
    assert count_heads(smaller) == 6
    reference = silenced(model, "llama", getattr(smaller.config, KEY))
    for options in ({}, {"num_beams": 2}, {"cache_implementation": "static", "prefill_chunk_size": 4}):
        found, expected = (x.generate(prompt, max_new_tokens=5, **options) for x in (smaller, reference))
        assert torch.equal(found, expected)
    paging = hf.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=16)
    settings = hf.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)
    (result,) = smaller.generate_batch(prompt.tolist(), settings, paging, progress_bar=False).values()
    assert result.generated_tokens == expected[0, 6:].tolist() and _compat.PAGE_SIZES.holds()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_unpad_and_export(tmp_path):
    model = family("bert", "headwise")
    batch = batch_for(model)
    smaller = headwise.prune(model, [batch], keep=3)
    expected = logits(smaller, batch).detach()
    torch.onnx.export(smaller, tuple(batch.values()), tmp_path / "m.onnx", input_names=list(batch), dynamo=False)
    (exported,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {k: x.numpy() for k, x in batch.items()})
    assert_close(torch.from_numpy(exported), expected)
    assert_close(logits(headwise.transformers.unpad(smaller), batch), expected)
    again = headwise.prune(smaller, [batch], keep=2)
    assert headwise.status(again).unpadded
    assert_close(logits(again, batch), logits(silenced(model, "bert", getattr(again.config, KEY)), batch))


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("T5Model", {"vocab_size": 50, "d_model": 8, "d_ff": 8, "num_layers": 1}, "an encoder and a decoder"),
        ("T5EncoderModel", {"vocab_size": 50, "d_model": 8, "d_ff": 8, "num_layers": 1}, "relative positions"),
        ("MPNetModel", TEXT, "lets Headwise replace"),
        ("GPTNeoXModel", TEXT, "do not lie one after another"),
        ("Olmo2Model", TEXT, "does not run with fewer heads"),
        ("Phi3Model", GROUPED, "neither three projections"),
        ("BertModel", TEXT | {"is_decoder": True, "add_cross_attention": True}, "cross-attention"),
        ("SwinModel", {"embed_dim": 8, "depths": [1, 1], "num_heads": [2, 4]}, "no single number of heads"),
        ("LlamaModel", TEXT | {"num_key_value_heads": 1}, "share one key head"),
    ],
)
def test_other_layouts_are_refused(name, settings, reason):
    model = make(name, settings)
    with pytest.raises(ValueError, match=f"cannot prune {name}: .*{reason}"):
        headwise.prune(model, [batch_for(model)], keep=4)


def test_large_states_are_no_reason_to_refuse(tmp_path):
    """MobileBERT has no normalization. With random weights, rounding alone moves its states by 0.01."""
    model = make("MobileBertModel", TEXT)
    batch = batch_for(model)
    headwise.prune(model, [batch], keep=4).save_pretrained(tmp_path)
    ours, exact = load(model, tmp_path), outputs_of(type(model).from_pretrained(tmp_path).double(), batch)
    assert count_heads(ours) == 4 and exact.abs().max() > 1000
    assert (outputs_of(ours, batch) - exact).norm() < 1e-5 * exact.norm()


@pytest.mark.usefixtures("fresh_warnings")
@pytest.mark.parametrize("change", ["heads", "output", "saving", "static cache"])
def test_heads_stay_as_zeros_where_cutting_them_would_change_a_result(change, tmp_path, monkeypatch):
    model = family("llama")
    batch = batch_for(model)
    headwise.prune(model, [batch], keep=4).save_pretrained(tmp_path)
    save = hf.PreTrainedModel.save_pretrained
    if change == "heads":  # Each head depends slightly on how many there are.
        forward = torch.nn.Linear.forward
        monkeypatch.setattr(torch.nn.Linear, "forward", lambda x, y: forward(x, y) * (1 + x.out_features / 4000))
    elif change == "output":
        forward = type(model.model).forward
        width = lambda x: x.layers[0].self_attn.o_proj.in_features  # noqa: E731
        monkeypatch.setattr(model.model.__class__, "forward", lambda x, **y: (forward(x, **y)[0] * width(x),))
    elif change == "saving":
        monkeypatch.setattr(hf.PreTrainedModel, "save_pretrained", lambda x, path, state_dict: save(x, path))
    else:
        monkeypatch.setattr(hf.GenerationMixin, "_prepare_static_cache", lambda *_, **__: hf.DynamicCache())
    for assumption in (_compat.SAVING, _compat.STATIC_CACHE):
        monkeypatch.setattr(assumption, "mismatch", None)
    reason = {"heads": "depend on each other", "output": "by another way"}.get(change, "transformers has changed")
    with pytest.warns(headwise.FallbackWarning, match=reason):
        assert load(model, tmp_path).num_parameters() == model.num_parameters()
    with pytest.raises(ValueError, match=reason):
        headwise.prune(model, [batch], keep=4)


def test_taggers_and_answers_are_scored_by_their_logits_on_real_tokens():
    tagger, reader = make("BertForTokenClassification", TEXT), make("BertForQuestionAnswering", TEXT)
    batch = batch_for(tagger)
    opposite = [-outputs_of(tagger, batch).detach()]
    assert curve.quality_of(tagger, [batch], opposite) == pytest.approx({"Distance": 2, "Agreement": 0})
    reader.qa_outputs.bias.data.fill_(-100)  # So that the zeros of the padding would win.
    target = outputs_of(reader, batch).detach()
    assert_close(target[0, :, 1], reader(**batch).end_logits[0])
    target[1, reader(**batch).end_logits[1, :3].argmin(), 1] = -1
    assert curve.quality_of(reader, [batch], [target])["Agreement"] == pytest.approx(2 / 3)


def test_bad_arguments():
    model = built("bert")
    batch = batch_for(model)
    for batches, keep, error, message in (
        ([], 4, ValueError, "no batches"),
        (["a text"], 4, TypeError, "with a tensor input_ids"),
        ([batch, batch | {"labels": torch.ones(3)}], 4, ValueError, "some have none"),
        ([batch | {"labels": torch.ones(3)}], 4, ValueError, "gives no loss"),
        ([batch | {"label": torch.ones(3)}], 4, ValueError, "call it labels"),
        ([batch], 1, ValueError, "expected 2 to 8, since each layer"),
        ([batch], 9, ValueError, "the model has 8 heads"),
        ([batch], 0.5, TypeError, "keep"),
    ):
        with pytest.raises(error, match=message):
            headwise.prune(model, batches, keep=keep)
    with pytest.raises(ValueError, match="all its labels are -100"):
        headwise.prune(family("bert"), [batch | {"labels": torch.full((3,), -100)}], keep=4)
    model.encoder.layer[1].attention.self.key.weight = model.encoder.layer[0].attention.self.key.weight
    with pytest.raises(ValueError, match="tied"):
        headwise.prune(model, [batch], keep=4)


@pytest.fixture
def prune(cli, monkeypatch):
    """The command, with no time spent on timing."""
    monkeypatch.setattr(
        "headwise._diagnostics.prune_trial.curve.median_seconds", lambda calls, *_, **__: dict.fromkeys(calls, 1)
    )
    return lambda model, *more, keep=7, **options: cli("prune", model, "--keep", keep, "--data", *more, **options)


def contents(path):
    return {file.relative_to(path).as_posix(): file.read_bytes() for file in Path(path).rglob("*.*")}


def test_the_command_scores_other_rows_and_protects_files(prune):
    model = make("BertForSequenceClassification", TEXT | {"id2label": {0: "bad", 1: "good"}}).half()
    model.classifier.bias.data[1] = 50
    model.save_pretrained("m")
    save_tokenizer("m")
    rows = [f"w{n} w{n + 1} {'w3 ' * (n % 4)},{label}\n" for n, label in enumerate(["good", "1", "GOOD"] * 3, 1)]
    Path("d.csv").write_text("".join(["text,label\n", *rows, *rows, "w9,\n"]))
    before = contents("m")
    printed = prune("m", "d.csv", "-o", "small").out
    assert "the loss on 5 rows. The table is for 4 other rows" in printed and printed.count("100.00%") == 2
    assert count_heads(load(model, "small")) == 7 and hf.AutoTokenizer.from_pretrained("small")("w7").input_ids == [7]
    written = contents("small")
    assert written.keys() == before.keys() | {"pruning.png"}
    assert {x.dtype for x in load_file("small/model.safetensors").values()} == {torch.float16}

    Path("small/config.json").write_text("mine")
    assert "--force" in prune("m", "d.csv", "-o", "small", status=2).err
    assert contents("small") == written | {"config.json": b"mine"}
    prune("m", "d.csv", "-o", "small", "--force")
    assert "also an input" in prune("m", "d.csv", "-o", "./m/", "--force", status=2).err
    Path("bad.csv").write_text("text,label\nw1,good\nw2,fair\n")
    assert "row 3: the label 'fair'" in prune("m", "bad.csv", "-o", "other", status=2).err
    assert contents("m") == before and {x.name for x in Path().iterdir()} == {"m", "small", "d.csv", "bad.csv"}

    Path("pairs.csv").write_text("a,b,y\nw1,w2 w3,0\nw4 w5,w6,1\n")
    prune("small", "pairs.csv", "--columns", "a,b,y", "-o", "smaller", keep=6)
    assert count_heads(load(model, "smaller")) == 6


def test_a_folder_has_no_weights_while_it_mixes_two_models(prune, monkeypatch):
    Path("d.txt").write_text("w1 w2\nw3 w4\n")
    prune(saved("bert"), "d.txt", "-o", "out")
    atomic_path, seen = folder.atomic_path, []

    @contextmanager
    def watched(path):
        with atomic_path(path) as draft:
            yield draft
        seen.append(Path("out/model.safetensors").exists())

    monkeypatch.setattr(folder, "atomic_path", watched)
    prune("bert", "d.txt", "-o", "out", keep=8)
    assert seen == [False] * (len(contents("out")) - 1) + [True]
    for other in ("model.safetensors.index.json", "pytorch_model.bin"):  # A loader would fall back on them.
        (path := Path("out", other)).touch()
        assert f"{other} is another model's" in prune("bert", "d.txt", "-o", "out", "--force", status=2).err
        path.unlink()


def test_the_command_knows_pairs_by_their_usual_names(prune):
    for name, labels in (("reranker", 1), ("judge", 2)):
        make("BertForSequenceClassification", TEXT | {"num_labels": labels}).save_pretrained(name)
        save_tokenizer(name)
    # The rows are distinct only as pairs.
    Path("d.csv").write_text("A title;;\nQuery;Passage;label\nw1 w2;w3 w4;0\nw1 w2;w5;1\n", encoding="utf-8-sig")
    for name, options, method in (
        ("reranker", [], "own outputs"),
        ("judge", [], "the loss"),
        ("judge", ["--columns", "query,passage"], "own outputs"),
    ):
        assert f"{method} on 1 row." in prune(name, "d.csv", *options, "-o", "out", keep=8).out
    printed = prune("reranker", "d.csv", "--columns", "query,passage,label", "-o", "out", status=2).err
    assert "reranker is ranked without labels" in printed


def test_the_command_on_an_embedder_a_language_model_and_pictures(prune):
    Path("d.txt").write_text("".join(f"w{n}, w{n + 1} {'w3 ' * (n % 4)}\n" for n in range(1, 9)))
    model = make("BertForPreTraining", TEXT)
    model.save_pretrained("bert")
    Path("bert/config.json").write_text(Path("bert/config.json").read_text().replace("PreTraining", "MaskedLM"))
    save_tokenizer("bert")
    Path("bert/1_Pooling").mkdir()
    Path("bert/1_Pooling/config.json").write_text("{}")
    Path("bert/modules.json").write_text(json.dumps([{"path": ""}, {"path": "1_Pooling"}]))
    assert "Similarity" in prune("bert", "d.txt", "-o", "out").out
    assert contents("out").keys() >= contents("bert").keys()
    assert torch.equal(hf.AutoModel.from_pretrained("out").pooler.dense.weight, model.bert.pooler.dense.weight)

    assert "modules.json is another model's" in prune(saved("llama"), "d.txt", "-o", "out", status=2).err
    printed = prune("llama", "d.txt", "-o", "lm", "--rows", 4, keep=5)
    assert "the loss on 2 rows" in printed.out and "6 heads are kept, not 5" in printed.err

    family("vit").save_pretrained("vit")
    Path("vit/preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor", "size": 16}')
    Path("pictures").mkdir()
    for colour in ("red", "blue"):
        Image.new("RGB", (20, 30), colour).save(f"pictures/{colour}.png")
    Path("pictures/d.csv").write_text("image\nred.png\nblue.png\n")
    assert "Agreement" in prune("vit", "pictures/d.csv", "-o", "eye").out
    assert "preprocessor_config.json" in contents("eye")
    Path("pictures/d.csv").write_text("file,label\nred.png,0\ngreen.png,1\n")
    assert "row 3: vit takes pictures, and there is no file" in prune("vit", "pictures/d.csv", "-o", "x", status=2).err

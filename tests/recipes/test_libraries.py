"""The snippets of docs/recipes.md, and transformers' `Trainer`. `make test-recipes` installs their libraries."""

import copy
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from diffusers import UNet2DConditionModel
from sentence_transformers import CrossEncoder, SentenceTransformer

import headwise
from headwise.transformers import unpad

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
TEXTS = ["Attention lets every token look at all the others, however far apart they stand.", "Short.", "Rain in Spain"]


def snippets(title):
    return re.findall(r"^```python\n(.*?)^```$", PAGE.partition(f"## {title}\n")[2].partition("\n## ")[0], re.S | re.M)


def passes(run):
    before = headwise.call_counts()
    run()
    return [headwise.call_counts()[name] - before[name] for name in ("forward", "backward")]


def test_sentence_transformers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    *embedding, reranking = snippets("sentence-transformers")
    names = {"texts": TEXTS}
    stock = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    for code in embedding:
        names.pop("vectors", None)
        exec(code, names)
        np.testing.assert_allclose(names["vectors"], stock.encode(TEXTS), atol=1e-5)
    seen = []
    layer = next(x for x in names["model"].modules() if type(x).__name__ == "BertIntermediate")
    layer.register_forward_pre_hook(lambda _, given: seen.append(given[0].shape[:2]))
    texts = [TEXTS[0] * 10, *TEXTS[1:] * 15]
    names["model"].encode(texts)
    lengths = [len(x) for x in stock.tokenizer(texts).input_ids]
    assert seen == [(1, sum(lengths))]

    exec(reranking, names)
    pairs = [("What is attention?", text) for text in TEXTS]
    expected = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2").predict(pairs)
    np.testing.assert_allclose(names["scores"], expected, atol=1e-4)
    assert passes(lambda: names["reranker"].predict(pairs[1:])) == [6, 0]


def test_workers_run_on_headwise():
    model = unpad(SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2"))
    context = torch.multiprocessing.get_context("spawn")
    with context.Pool(1) as pool:
        assert pool.apply(encode_and_count, (model,)) == [6, 0]


def encode_and_count(model):
    return passes(lambda: model.encode(TEXTS[1:]))


def assert_same_as_stock(code, names, stock_call, layers):
    assert passes(lambda: exec(code, names)) == [layers, 0]
    model, results = names["model"], []
    for output in (names["output"], stock_call(names["model"])):
        model.zero_grad()
        backward_calls = passes(output.sin().sum().backward)[1]
        assert backward_calls == (layers if output is names["output"] else 0)
        results.append([output, torch.cat([x.grad.flatten() for x in model.parameters()])])
    for ours, stock in zip(*results, strict=True):
        assert (ours - stock).norm() < 1e-5 * stock.norm()


def test_timm():
    images = torch.randn(2, 3, 224, 224)
    assert_same_as_stock(snippets("timm")[0], {"images": images}, lambda model: model(images), 12)


def test_diffusers(tmp_path):
    UNet2DConditionModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        cross_attention_dim=24,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    ).save_pretrained(tmp_path / "unet")
    inputs = {"latents": torch.randn(2, 4, 16, 16), "timestep": 10, "text_states": torch.randn(2, 7, 24)}
    names = inputs | {"name": tmp_path}
    assert_same_as_stock(snippets("diffusers")[0], names, lambda model: model(*inputs.values()).sample, 8)


def test_the_trainer(tmp_path):
    rows = [{"input_ids": list(range(5, 8 + 3 * n)), "labels": n % 2, "unused": "column"} for n in range(4)]

    def collate(rows):
        assert "unused" not in rows[0]
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
        return {"input_ids": ids, "attention_mask": ids != 0, "labels": torch.tensor([row["labels"] for row in rows])}

    sizes = {"hidden_size": 48, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 100}
    stock = hf.BertForSequenceClassification(
        hf.BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    )
    ours = unpad(copy.deepcopy(stock))
    settings = hf.TrainingArguments(tmp_path, max_steps=3, use_cpu=True, report_to=[], disable_tqdm=True)
    trainers = [hf.Trainer(model, settings, collate, rows) for model in (ours, stock)]
    assert [passes(trainer.train) for trainer in trainers] == [[6, 6], [0, 0]]
    assert trainers[0].state.log_history[-1]["train_loss"] == pytest.approx(
        trainers[1].state.log_history[-1]["train_loss"], rel=1e-5
    )

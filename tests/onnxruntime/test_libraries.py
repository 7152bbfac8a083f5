"""The recipes of docs/onnxruntime.md for libraries that make their own sessions, on the published MiniLM.

Each runs in a process of its own, with the packages that `make test-onnxruntime` has put in build/onnxruntime/.
"""

import re
import shutil
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from support import python

ROOT = Path(__file__).parents[2]
RECIPES = re.findall(r"^```python\n(.*?)^```$", (ROOT / "docs/onnxruntime.md").read_text(), re.S | re.M)
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "ANONYMIZED_TELEMETRY": "False",
}
#: Points each library at the current folder, in the place of its own download.
SETUPS = {
    "chromadb": "from chromadb.utils.embedding_functions import ONNXMiniLM_L6_V2 as E\n"
    "E.DOWNLOAD_PATH, E._download_model_if_not_exists = '.', lambda _: None",
    "fastembed": "import fastembed, functools\n"
    "fastembed.TextEmbedding = functools.partial(fastembed.TextEmbedding, cache_dir='.', specific_model_path='onnx')",
    "sentence_transformers": "",
}
CHECK = """
import headwise, numpy
texts = ["A short one.", "The keeper of the lighthouse climbed the stairs before dawn. " * 4, ""]
exec(recipe.replace("headwise.onnxruntime.enable(unpad=True)", ""))
stock = vectors
assert headwise.call_counts()["forward"] == 0
with headwise.profile() as found:
    exec(recipe)
assert [(x.kind, x.calls) for x in found.shapes] == [("ONNX Runtime, unpadded", 6)], found
numpy.testing.assert_allclose(vectors, stock, atol=1e-5)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has the model where sentence-transformers finds it by its name, and Chroma and fastembed in onnx/."""
    folder, name = tmp_path_factory.mktemp("models"), "sentence-transformers/all-MiniLM-L6-v2"
    for inner in ("onnx", f"{name}/onnx", f"{name}/1_Pooling"):
        (folder / inner).mkdir(parents=True)
    for inner in ("onnx", f"{name}/onnx"):
        shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), folder / inner)
    for file in ("config", "tokenizer", "tokenizer_config", "special_tokens_map"):
        for inner in ("onnx", name):
            shutil.copy(hf_hub_download(name, f"{file}.json"), folder / inner)
    for file in ("modules.json", "sentence_bert_config.json", "1_Pooling/config.json"):
        shutil.copy(hf_hub_download(name, file), folder / name / file)
    return folder


@pytest.mark.parametrize("library", SETUPS)
def test_the_vectors_are_the_stock_ones(library, folder, monkeypatch):
    monkeypatch.chdir(folder)
    (recipe,) = (code for code in RECIPES if library in code)
    code = f"{SETUPS[library]}\nrecipe = {recipe!r}\n{CHECK}"
    result = python("-c", code, PYTHONPATH=str(ROOT / "build/onnxruntime" / library), HEADWISE_STRICT="1", **OFFLINE)
    assert result.returncode == 0, result.stderr

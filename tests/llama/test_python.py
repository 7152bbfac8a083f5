"""llama-cpp-python with Headwise. `make test-llama` runs these."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.pretrained
SWITCHING = """
import sys
import headwise, llama_cpp

def made(**settings):
    return llama_cpp.Llama(sys.argv[1], verbose=False, **settings)

def answer(model):
    model.reset()
    before = headwise.call_counts()["forward"]
    text = model("1, 2, 3, 4, 5,", max_tokens=6, temperature=0)["choices"][0]["text"]
    assert text == " 6, 7,", text
    return headwise.call_counts()["forward"] - before

earlier = made(flash_attn=True)
headwise.llama_cpp.enable(*sys.argv[2:])
headwise.llama_cpp.enable(*sys.argv[2:])
models = [earlier, made(), made(type_k=8, type_v=8), made(flash_attn=False)]
headwise.llama_cpp.disable()
headwise.llama_cpp.disable()
models.append(made(flash_attn=True))
headwise.llama_cpp.enable(*sys.argv[2:])
counts = [answer(model) for model in [*models, made()]]
assert [min(count, 6 * 30) for count in counts] == [0, 180, 180, 0, 0, 180], counts
"""


@pytest.mark.parametrize("is_prebuilt", [True, False])
def test_it_serves_what_is_made_while_it_is_on(model, source, is_prebuilt):
    words = [sys.executable, "-c", SWITCHING, model, *([] if is_prebuilt else [source])]
    without_tools = {"CXX": "absent", "PIP_NO_INDEX": "1"} if is_prebuilt else {}
    log = subprocess.run(words, capture_output=True, text=True, env=os.environ | without_tools)
    assert log.returncode == 0, log.stderr
    assert log.stderr.count("headwise: attention runs on Headwise") == 1


def test_inside_run_the_switch_starts_on(command, model):
    start = SWITCHING.partition("earlier =")[0].replace("import headwise,", "import headwise.llama_cpp,")
    script = """
earlier = made(flash_attn=True)
headwise.llama_cpp.disable()
later = made(flash_attn=True)
headwise.llama_cpp.enable()
assert [answer(model) > 0 for model in (earlier, later, made())] == [True, False, True]
"""
    log = command("llama", "run", sys.executable, "-c", start + script, model).stderr
    assert [line for line in log.splitlines() if "headwise" in line or "register" in line] == [log.splitlines()[-1]]


def test_a_real_vision_encoder_gives_the_stock_embeddings(source, converted):
    script = """
import contextlib, pathlib, sys, numpy, PIL.Image
from ggml_hosts.in_process import picture_encoder
model, encoder, picture = map(pathlib.Path, sys.argv[1:])
with contextlib.ExitStack() as stack:
    encode = picture_encoder(model, encoder, numpy.array(PIL.Image.open(picture).convert("RGB")), stack)
    ours, stock = encode(True), encode(False)
print(numpy.linalg.norm(ours - stock) / numpy.linalg.norm(stock))
"""
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    files = converted(name), converted(name, "--mmproj"), source / "tools/mtmd/test-1.jpeg"
    difference = float(
        subprocess.check_output([sys.executable, "-c", script, *files], cwd=Path(__file__).parents[2] / "tools")
    )
    print(difference)
    assert 0 < difference < 0.03  # Each layer rounds its inputs to 8 bits, which magnifies the least difference.


def test_a_second_build_needs_neither_the_index_nor_a_compiler(command):
    assert command("llama", "build").stdout == command("llama", "build", PIP_NO_INDEX="1", CXX="absent").stdout


def test_the_snippet_of_the_docs(model, tmp_path):
    (tmp_path / "model.gguf").symlink_to(model)
    (code,) = re.findall(
        r"^```python\n(.*?)^```$", (Path(__file__).parents[2] / "docs/llama.md").read_text(), re.S | re.M
    )
    subprocess.run([sys.executable, "-c", f"{code}assert headwise.call_counts()['forward']"], cwd=tmp_path, check=True)


def test_the_benchmark_needs_no_model(command):
    rows = json.loads(command("bench", "llama", "--depth", "4", "--rounds", "1", "--json").stdout)["tables"]["llama"][
        "rows"
    ]
    assert [row["name"] for row in rows] == ["prompt, f16", "generation, f16", "prompt, q8_0", "generation, q8_0"]
    assert rows[0]["tokens_per_second"].keys() == {"Headwise", "-fa on", "-fa off"}


@pytest.mark.parametrize("options", [["--causal"], ["--dtype", "bf16"]])
def test_ggml_is_a_peer_of_the_benchmark(command, options):
    shapes = ["--shape", "2,4/2,70,32", "--shape", "1,4,3x300,64"]
    report = json.loads(command("bench", *shapes, *options, "--rounds", "1", "--json").stdout)
    assert ["ggml" in row["seconds"] for row in report["tables"]["custom"]["rows"]] == [True, True]

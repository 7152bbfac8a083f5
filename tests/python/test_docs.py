"""Every snippet of the README and the docs runs, with no warning. Small random models stand in for pretrained ones."""

import ast
import inspect
import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from PIL import Image
from support import qkv, require_program
from tokenizers import Tokenizer, models, pre_tokenizers

import headwise
import headwise.torch
import headwise.transformers
from headwise.llama_cpp._preload import LIBRARY

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
GPT2, VIT = "openai-community/gpt2", "google/vit-base-patch16-224"
MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
NETWORK = "network N { input: (5,) layers: Embedding(9, 8) TransformerEncoder(num_heads=8, ff_dim=8) Output(9) }"
#: Blocks that are read and not run.
PROSE = {"text", "mermaid"}
LANGUAGES = {"python", "sh", "cpp", "c", "cmake", "", "neural", "ini", "dockerfile", "csv", "json", "conll", *PROSE}
#: By page, what marks the snippets and commands that need more than .venv has. The named folders of tests/ run them.
ELSEWHERE = {
    "README.md": r"sentence_transformers",  # recipes/readme.py, in `make test-packages`
    "recipes.md": r"",  # recipes
    "llama.md": r"llama_cpp|llama build|--source|bench llama",  # llama
    "onnxruntime.md": r"",  # onnxruntime
    "c.md": r"",  # python/test_c_page.py
    "cuda.md": r"^build/cuda/",  # It needs a GPU.
}
#: A script stands in for each, so the test shows that a command reaches the program, and not what the program does.
PROGRAMS = ["ollama", "llama-server", "whisper-cli", "sd-cli", "sudo", "systemctl", "journalctl", "docker", "curl"]

pytestmark = pytest.mark.filterwarnings("error")


def blocks(page):
    """Their languages and their texts."""
    found = re.findall(r"^( *)```(\w*)\n(.*?)^\1```$", page.read_text(), re.S | re.M)
    return [(language, textwrap.dedent(code)) for _, language, code in found]


def snippets(page, *languages):
    """Those that this file runs. Each line of a shell's block is one."""
    found = [code for language, code in blocks(page) if language in languages]
    if languages == ("sh",):
        found = [line for line in "".join(found).replace("\\\n", "").splitlines() if shlex.split(line, comments=True)]
    return [code for code in found if page.name not in ELSEWHERE or not re.search(ELSEWHERE[page.name], code)]


def pages_with(*languages):
    return pytest.mark.parametrize("page", [x for x in PAGES if snippets(x, *languages)], ids=lambda page: page.name)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_escapes_the_tests(page):
    assert 2 * len(blocks(page)) == len(re.findall(r"^ *```", page.read_text(), re.M))
    for language, code in blocks(page):
        assert language in LANGUAGES
        if language in PROSE:
            assert not re.search(r"^(\$ )?(headwise|pip|make|python|sudo|import) ", code, re.M), "mark it sh or python"


@pytest.fixture
def _files(cli):
    """What the snippets take for granted. A folder of the same name comes before a model hub."""
    Path("examples").symlink_to(ROOT / "examples")
    words = Tokenizer(models.WordLevel({"?": 0, "Mary": 1, "John": 2}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(GPT2)
    hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=3, n_embd=384, n_inner=8, n_layer=11, n_head=12)).save_pretrained(GPT2)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    for name in (MINILM, RERANKER):
        hf.BertModel(hf.BertConfig(vocab_size=3, **sizes)).save_pretrained(name)
        hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?").save_pretrained(name)
    hf.ViTModel(hf.ViTConfig(**sizes)).save_pretrained(VIT)
    Path(VIT, "preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor"}')
    Path("train.py").write_text("import torch; torch.nn.TransformerEncoderLayer(8, 2)(torch.ones(4, 1, 8))")
    Path("texts.txt").write_text("Mary John\nJohn Mary\n")
    for name, text in re.findall(r"`(\S+)`:\n\n```\w+\n(.*?)```", (ROOT / "docs/data.md").read_text(), re.S):
        Path(name).write_text(text)
    Image.new("RGB", (40, 30)).save("cat.jpg")
    headwise.Model(NETWORK).save("model.safetensors")
    for name in ("train", "test"):
        np.savez(name, x=np.ones((4, 5), int), y=np.ones((4, 5), int))


@pytest.fixture
def shell(tmp_path):
    """Runs a line in bash, where `headwise` and `python` are those under test, and `PROGRAMS` do nothing."""
    folder = tmp_path / "bin"
    folder.mkdir()
    own = {"python": f'exec "{sys.executable}" "$@"', "headwise": f'exec "{sys.executable}" -m headwise "$@"'}
    for name, script in (dict.fromkeys(PROGRAMS, "") | own).items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)

    def run(line):
        environment = os.environ | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
        result = subprocess.run(["bash", "-ec", line], env=environment, capture_output=True, text=True, timeout=280)
        assert result.returncode == 0, (line, result.stderr)
        assert not re.search(r"Warning: |^(error|warning): ", result.stderr, re.M), (line, result.stderr)

    return run


def is_repeated(page, line):
    """Whether an earlier page has the same command, and it writes no file that a later line could need."""
    earlier = (shlex.split(x, comments=True) for other in PAGES[: PAGES.index(page)] for x in snippets(other, "sh"))
    return re.match("headwise (check|compare|exec|llama run)", line) and shlex.split(line, comments=True) in earlier


@pytest.mark.usefixtures("_files", "in_process")
@pages_with("sh")
def test_commands(page, cli, shell):
    for line in snippets(page, "sh"):
        program, *arguments = shlex.split(line, comments=True)
        if is_repeated(page, line):
            continue
        # `exec` leaves the switch on, and `llama run` takes over its process.
        if program == "headwise" and arguments[0] not in ("exec", "llama") and not {"|", ">"} & set(arguments):
            shorter = {
                "study": "--epochs 1 --seeds 1 --heads 4 --lengths 20",
                "train": "--epochs 1",
                "compare": "--rounds 1",
            }
            cli(*arguments, *shorter.get(arguments[0], "").split())
        elif program == "make":
            assert re.search(rf"^([\w-]+ )*{arguments[0]}( [\w-]+)*:", (ROOT / "Makefile").read_text(), re.M)
        elif program == "pip":  # tools/test_packages.sh installs in each of these ways.
            extras = (ROOT / "pyproject.toml").read_text().partition("optional-dependencies]")[2].partition("\n\n")[0]
            for extra in re.findall(r"\w+", " ".join(re.findall(r"\[(.*?)\]", line))):
                assert f"\n{extra} = " in extras
        else:
            shell(line)


@pages_with("", "neural")
def test_networks(page):
    for code in snippets(page, "", "neural"):
        headwise.Model(code)


@pages_with("ini", "dockerfile")
def test_settings_name_the_preloaded_library(page):
    for code in snippets(page, "ini", "dockerfile"):
        (path,) = re.findall(r"LD_PRELOAD=([\w/.]+)", code)
        assert Path(path).name == LIBRARY.name


@pages_with("cmake")
def test_cmake_is_that_of_a_built_project(page):
    """tools/test_packages.sh builds these."""
    projects = "".join((ROOT / x / "CMakeLists.txt").read_text() for x in ("tests/engine_alone", "examples/c"))
    for line in "".join(snippets(page, "cmake")).splitlines():
        assert line.partition("#")[0].strip().replace("(app ", "(example ") in projects


def assert_signatures_are_current(code):
    signatures = re.findall(r"([\w.]+)\((.*?)\)(?:  #.*?)?$", code, re.S | re.M)
    assert signatures
    for name, parameters in signatures:
        function = headwise.MultiHeadAttention.__call__ if name == "layer" else getattr(headwise, name.split(".")[1])
        namespace = {}
        exec(f"def stated({parameters}): ...", namespace)
        stated, actual = (
            [(p.name, p.default) for p in inspect.signature(f).parameters.values() if p.name != "self"]
            for f in (namespace["stated"], function)
        )
        assert stated == actual, name


@pytest.mark.usefixtures("_files")
@pages_with("python")
def test_python(page, tmp_path):
    namespace = dict(zip("qkv", qkv(2, 2, 8, 4), strict=True)) | {
        "headwise": headwise,
        "torch": torch,
        "lengths": [8, 5],
        "name": GPT2,
        "AutoModel": hf.AutoModel,
        "AutoModelForCausalLM": hf.AutoModelForCausalLM,
        "layer": headwise.MultiHeadAttention(8, 2),
        "prompt": torch.randn(1, 3, 8),
        "next_token": torch.randn(1, 1, 8),
        "model": hf.AutoModel.from_pretrained(GPT2, attn_implementation="headwise"),
        "inputs": {"input_ids": torch.tensor([[1, 2]])},
        "tokens": ["a", "b"],
    }
    dist.init_process_group("gloo", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    try:
        for code in snippets(page, "python"):
            if ", *, " in code:
                assert_signatures_are_current(code)
                continue
            for statement in ast.parse(code).body:
                if "torch.convert" in ast.unparse(statement):
                    namespace["model"] = torch.nn.TransformerEncoderLayer(8, 2)
                exec(ast.unparse(statement), namespace)
    finally:
        dist.destroy_process_group()
        headwise.torch.disable()
        for name in [x for x in sys.modules if x.partition(".")[0] == "flash_attn"]:
            del sys.modules[name]


@pytest.mark.pretrained
@pytest.mark.usefixtures("cli")
def test_the_investigation_prints_what_it_says(capsys):
    code = "".join(snippets(ROOT / "docs/investigation.md", "python"))
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"\)  # (.*)", code)


@pages_with("cpp")
def test_cpp_compiles(page):
    given = {
        "api.md": "float* q, float* k, float* v, float* output, int batch, int heads, int length, int size",
        "cuda.md": "TensorView q, TensorView k, TensorView v, MutableTensorView output, void* stream, "
        "std::byte* memory",
    }
    for code in snippets(page, "cpp"):
        body = re.sub("#include.*", "", code)
        headers = "#include <headwise/headwise.h>\n#include <headwise/cuda.h>\nusing namespace headwise;"
        command = [require_program("c++"), "-std=c++20", "-fsyntax-only", f"-I{ROOT}/include", "-xc++", "-"]
        subprocess.run(command, input=f"{headers} void f({given[page.name]}) {{{body}}}", text=True, check=True)


def prose(page):
    return re.sub(r"^ *```.*?^ *```$", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    """As GitHub makes them: a repeated heading gets a number."""
    titles = [re.sub(r"\]\(.*?\)", "", title) for title in re.findall(r"^#+ (.*)", prose(page), re.M)]
    names = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
    return [f"{name}-{count}" if (count := names[:i].count(name)) else name for i, name in enumerate(names)]


def links(page):
    """The file and the anchor of each that stays in the repository."""
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = [
        f"{x.name}#{anchor}" for x, anchor in links(page) if not x.exists() or (anchor and anchor not in anchors(x))
    ]
    assert not broken


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {target for target, _ in links(PAGES[0])}

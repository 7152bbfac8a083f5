import json
import re
from pathlib import Path

import pytest
import typer
from support import python

import headwise
from headwise.cli import _app

# The one that needs torchrun is tested with the ranks.
EXAMPLES = [
    path for path in sorted((Path(__file__).parents[2] / "examples").glob("*.py")) if "torchrun" not in path.read_text()
]


def command(*arguments, **environment):
    return python("-m", "headwise", *arguments, **environment)


def test_check_passes_on_every_instruction_set():
    report = json.loads(command("check", "--no-hosts", "--json").stdout)
    assert report["version"] == headwise.__version__
    for isa in report["available_isas"]:
        result = command("check", "--no-hosts", HEADWISE_ISA=isa)
        assert result.returncode == 0
        assert f"Instruction set: {isa}" in result.stdout


def test_check_names_the_products_and_a_setting_forces_each():
    for product in json.loads(command("check", "--no-hosts", "--json").stdout)["available_products"]:
        result = command("check", "--no-hosts", HEADWISE_PRODUCT=product)
        assert result.returncode == 0
        assert f"Products: {product} for bfloat16 inputs" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        (["check"], {"HEADWISE_PRODUCT": "int4"}, "HEADWISE_PRODUCT is 'int4'"),
        (["check"], {"HEADWISE_ISA": "sse9"}, "HEADWISE_ISA is 'sse9'"),
        (["bench", "--shape", "1,2,3"], {}, "--shape is '1,2,3'"),
        (["bench", "--shape", "1,3/2,8,8"], {}, "key heads that divide"),
        (["bench", "prefil"], {}, "no table 'prefil'"),
        (["bench", "ggml", "--ggml", __file__], {}, "--ggml cannot be loaded"),
        (["bench", "--causal"], {}, "describe a --shape"),
        (["bench", "--plot", "no/such/folder.png"], {}, "there is no folder"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_cause(arguments, environment, message):
    result = command(*arguments, **environment)
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert message in result.stderr


def test_bench_times_ones_own_shapes_against_every_peer(tmp_path):
    result = command(
        "bench",
        "--shape",
        "1,2,48,16",
        "--shape",
        "1,4/2,1x64,16",
        "--causal",
        "--rounds",
        1,
        "--json",
        "--plot",
        tmp_path / "a.png",
    )
    rows = json.loads(result.stdout)["tables"]["custom"]["rows"]
    assert set(rows[0]["seconds"]) - {"ggml", "OpenVINO"} == {  # Those two are not always installed.
        "Headwise",
        "PyTorch",
        "ORT Attention",
        "ORT MultiHeadAttention",
        "ORT GroupQueryAttention",
    }
    assert [row["difference"] < 1e-5 for row in rows] == [True, True]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_bench_labels_simulated_threads():
    script = """
from headwise._diagnostics.bench import scaling, shapes
from headwise.cli import main

scaling.SHAPES = [shapes.parse_shape("1,4,256,32")]
main()
"""
    result = python("-c", script, "bench", "scaling", "--threads", 3, "--rounds", 1, COLUMNS="200")
    assert re.findall(r"(\d+) (real|simulated)", result.stdout) == [
        *((count, "real") for count in ("2", "3")),
        *((count, "simulated") for count in ("16", "64", "192")),
    ]
    assert len(re.findall(r"\d+%", result.stdout)) == 5


def test_bench_prints_training_with_dropout():
    result = command("bench", "--shape", "1,2,32,8", "--backward", "--dropout", 0.1, "--dtype", "bf16", "--rounds", 1)
    assert "× the fastest peer" in result.stdout


def test_a_disagreement_voids_its_table_and_keeps_the_others():
    script = """
from headwise._diagnostics.bench import attention, shapes
from headwise.cli import main

shapes.TABLES["prefill"] = [shapes.parse_shape("1,2,8,8")]
honest = attention.attention_workload

def wrong_in_prefill(shape):
    workload = honest(shape)
    if shape.queries == 8:
        ours = workload.contenders["Headwise"]
        workload.contenders["Headwise"] = lambda: ours() * 2
    return workload

attention.attention_workload = wrong_in_prefill
main()
"""
    result = python("-c", script, "bench", "prefill", "--shape", "1,2,16,8", "--rounds", 1, "--json")
    tables = json.loads(result.stdout)["tables"]
    assert (result.returncode, len(tables["prefill"]["rows"]), len(tables["custom"]["rows"])) == (1, 0, 1)
    assert "Headwise and a peer differ by 1.0e+00" in tables["prefill"]["error"]
    assert f"error: prefill: {tables['prefill']['error']}" in result.stderr


@pytest.mark.slow
def test_the_timed_epochs_agree_with_pytorch():
    from headwise._diagnostics.bench.epochs import epoch_workloads

    assert [workload.check() <= workload.tolerance for workload in epoch_workloads(None)] == [True, True]


@pytest.mark.slow
def test_the_demo_says_when_it_is_offline_and_still_compares(tmp_path):
    with_one_layer = (
        "import transformers as hf, headwise.cli\n"
        "build = hf.PreTrainedModel._from_config.__func__\n"
        "def shallow(cls, config, **rest):\n"
        "    config.num_hidden_layers = 1\n"
        "    return build(cls, config, **rest)\n"
        "hf.PreTrainedModel._from_config = classmethod(shallow)\n"
        "headwise.cli.main()"
    )
    result = python(
        "-c",
        with_one_layer,
        "demo",
        "--tokens",
        2,
        "--rounds",
        1,
        "--length",
        1024,
        HF_HUB_OFFLINE="1",
        HF_HOME=str(tmp_path),
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Using random weights") == 3
    assert "The outputs agree" in result.stdout


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_examples_run(example):
    result = python(example, HEADWISE_STRICT="1")
    assert result.returncode == 0, result.stderr


def test_a_peer_that_fails_is_reported_beside_the_others(tmp_path):
    (tmp_path / "openvino.py").write_text("raise ImportError('no [b]libopenvino')")
    (tmp_path / "openvino-1.dist-info").mkdir()
    (tmp_path / "openvino-1.dist-info/METADATA").write_text("Name: openvino\nVersion: 1")
    result = command("bench", "--shape", "1,2,16,8", "--rounds", 1, PYTHONPATH=str(tmp_path))
    assert "OpenVINO failed: no [b]libopenvino" in result.stdout
    assert "× the fastest peer" in result.stdout


def test_the_help_groups_the_commands_and_gives_flags_no_value(cli):
    def pages(command, *words):
        yield cli(*words, "--help").out
        for name, inner in getattr(command, "commands", {}).items():
            yield from pages(inner, *words, name)

    first, *others = pages(typer.main.get_command(_app))
    assert re.search(r"Speed up your model.*compare.*llama.*Try and test Headwise.*demo", first, re.S)
    assert "Commands" not in first, "a command is under no heading"
    assert len(others) >= 20
    assert not [page for page in (first, *others) if "<bool>" in page]

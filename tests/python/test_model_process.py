"""Models under stress: memory, time, signals, threads and forks."""

import errno
import signal
import sys

import numpy as np
import pytest
from networks import network
from support import python, run_script

import headwise
from headwise._io.files import atomic_path
from headwise._io.text import normalized
from headwise._models.data import Reader

TEXT = network("Embedding(50, 32, true) MultiHeadAttention(2, rope=true) GlobalAveragePooling1D() Output(2)", "(None,)")
LINE = network("Dense(1)", "(2,)")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_one_long_text_costs_only_itself(tmp_path):
    (tmp_path / "t.csv").write_text("text,label\n" + "good,a\nbad,b\n" * 3000 + "so " * 3000 + ",a\n")
    printed = run_script(f"""
        import headwise
        model, path = headwise.Model({TEXT!r}), {str(tmp_path / "t.csv")!r}
        headwise.set_num_threads(2)
        print(peak_mb(lambda: (model.train(path, epochs=1, tokens="words"), model.predict(path))))
    """)
    assert float(printed) < 50


def test_ragged_texts_train_as_their_padded_ids_do(tmp_path):
    random = np.random.default_rng(0)
    rows = [" ".join(random.choice(list("abcdefg"), length)) for length in [700, *random.integers(1, 40, 99)]]
    (tmp_path / "t.csv").write_text("text,label\n" + "".join(f"{row},{len(row) % 3 % 2}\n" for row in rows))
    on_text, on_ids = headwise.Model(TEXT), headwise.Model(TEXT)
    history = on_text.train(tmp_path / "t.csv", epochs=2)
    arrays = {name: np.array(x.tolist()) for name, x in Reader(on_text._core, False).read(tmp_path / "t.csv").items()}
    assert on_ids.train(arrays, epochs=2) == history
    alone = [on_text.predict_text(row) for row in rows]
    np.testing.assert_allclose(on_text.predict(tmp_path / "t.csv"), alone, atol=1e-5)


def test_on_epoch_does_not_read_the_whole_history(monkeypatch):
    model, seen, reads = headwise.Model(LINE), [], []
    describe = type(model._core).describe
    monkeypatch.setattr(type(model._core), "describe", lambda core: reads.append(1) or describe(core))
    assert model.train([[1, 2]], [3], epochs=300, on_epoch=seen.append) == seen
    assert 0 < len(reads) < 5


@pytest.mark.parametrize("wrong", [np.ones(5), [np.nan], "no"])
def test_set_weights_sets_all_or_none(wrong):
    model = headwise.Model(network("Dense(3) Dense(1)", "(2,)"))
    before = model.get_weights()
    changed = {name: x + 1 for name, x in before.items()}
    for name in (min(before), max(before), "unknown"):
        with pytest.raises(ValueError, match=name):
            model.set_weights(changed | {name: wrong})
    assert all((x == before[name]).all() for name, x in model.get_weights().items())


@pytest.mark.parametrize(
    "call",
    [
        "headwise.Model('network N { input: (30000,) layers: Dense(30000) }')",
        "headwise.MultiHeadAttention(16384, 32)",
        "text.predict_text('so ' * 20_000_000)",
        "text.predict_text('the\\u0301 ' * 20_000_000)",
        "ids.predict(np.ones((1, 8_000_000), np.int32))",
        "ids.predict(long_and_short)",
    ],
)
def test_long_calls_stop_at_ctrl_c(call, tmp_path):
    (tmp_path / "t.csv").write_text("text,label\ngood,a\nbad,b\n")
    printed = run_script(f"""
        import numpy as np, headwise
        headwise.set_num_threads(2)
        text, ids = headwise.Model({TEXT!r}), headwise.Model({TEXT!r})
        text.train({str(tmp_path / "t.csv")!r}, epochs=1)
        long_and_short = np.ones((3, 200_000), np.int32)
        long_and_short[1:, 300:] = 0
        print(seconds_to_stop(lambda: {call}, 0.3))
    """)
    assert float(printed) < 1


@pytest.mark.parametrize("unit", ["e\u0323\u0301 ", "a\r\r\n", "\u1100\u1161\u11a8", "\u304b\u3099\u4e00"])
def test_a_long_text_is_normalized_as_a_short_one_is(unit):
    for start in ("", "x", "xx", "xxx"):
        assert normalized(start + unit * 100_000) == start + normalized(unit) * 100_000


@pytest.mark.parametrize(
    "work",
    [
        "headwise.attention(x, x, x)",
        "headwise.attention(*tensors)",
        "layer(x)",
        "model.train([[1, 2]], [3], epochs=10**6, on_step=lambda step: sum(range(1000)))",
    ],
)
def test_the_interpreter_exits_while_a_daemon_thread_is_in_a_call(work):
    script = f"""
import threading, time, numpy as np, headwise
x, layer, model = np.ones((2, 64, 8), np.float32), headwise.MultiHeadAttention(8, 2), headwise.Model({LINE!r})
if "tensors" in {work!r}:
    import torch, headwise.torch
    tensors = torch.ones(3, 2, 64, 8).unbind()
def loop():
    while True:
        {work}
threading.Thread(target=loop, daemon=True).start()
time.sleep(0.2)
"""
    result = python("-c", script)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_child_forked_while_a_model_is_busy_works_or_raises():
    printed = run_script(f"""
        import os, signal, threading, warnings, numpy as np, headwise
        warnings.simplefilter("ignore")
        model, x = headwise.Model({LINE!r}), np.ones((4, 2))
        def in_a_child():
            if (child := os.fork()) == 0:
                signal.alarm(20)
                try:
                    print(model.predict(x).size, flush=True)
                except RuntimeError as error:
                    print("raised" * ("forked" in str(error)), flush=True)
                os._exit(0)
            os.waitpid(child, 0)
        def while_busy(work):
            inside, leave = threading.Event(), threading.Event()
            thread = threading.Thread(target=work, args=(lambda *_: (inside.set(), leave.wait()),))
            thread.start(), inside.wait(), in_a_child(), leave.set(), thread.join()
        while_busy(lambda pause: model._core.predict({{"x": x}}, pause))
        while_busy(lambda pause: model.train(x, np.ones(4), epochs=1, on_step=pause))
        model.train(x, np.ones(4), epochs=1, on_epoch=lambda _: in_a_child())
    """)
    assert printed.split() == ["4", "raised", "4"]


def save_text(path):
    with atomic_path(path) as draft:
        draft.write_text("new")


@pytest.mark.parametrize("save", [headwise.Model(LINE).save, save_text])
def test_saving_writes_the_target_of_a_dangling_link(save, tmp_path):
    (tmp_path / "far").mkdir()
    (tmp_path / "link").symlink_to("far/next")
    (tmp_path / "far/next").symlink_to("real")
    save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "far/real").stat().st_size > 0


@pytest.mark.parametrize("mode", [0o600, 0o440, 0o664])
def test_a_draft_is_never_more_open_than_the_file_that_it_replaces(tmp_path, mode):
    (tmp_path / "old").touch()
    (tmp_path / "old").chmod(mode)
    with atomic_path(tmp_path / "old") as draft:
        assert draft.stat().st_mode & 0o077 == 0
    assert (tmp_path / "old").stat().st_mode & 0o777 == mode


@pytest.mark.parametrize("save", ["model.save(path)", "model.export(path, to='torch')"])
def test_sigterm_while_saving_leaves_nothing(tmp_path, save):
    script = f"""
import os, pathlib, signal, threading, headwise
folder = pathlib.Path({str(tmp_path)!r})
model, path = headwise.Model("network N {{ input: (4000,) layers: Dense(4000) }}"), folder / "m"
def stop_at_the_first_draft():
    while not any(folder.iterdir()):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
threading.Thread(target=stop_at_the_first_draft).start()
while True:
    {save}
"""
    assert python("-c", script).returncode == -signal.SIGTERM
    assert [path.name for path in tmp_path.iterdir() if path.name.startswith(".")] == []


def test_a_full_disk_is_named_with_the_users_file(tmp_path):
    (tmp_path / "out.csv").write_text("old")
    with pytest.raises(OSError, match=r"The disk is full: '.*/out\.csv'"), atomic_path(tmp_path / "out.csv"):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]

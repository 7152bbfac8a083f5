"""A .gguf file, in the llama-server on the PATH or else in llama-cpp-python, with their default settings."""

import http.client
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ..._engine.fallback import report_fallback
from ..._engine.runtime import get_num_threads
from .comparison import Announce, compare
from .runner import Job, Outcome, RunError, Runner, megabytes_of
from .texts import NEW_TOKENS, Texts
from .verdict import Verdict

#: A server gives the probabilities of so many of the likeliest tokens.
_LIKELIEST = 100
_SERVED = "attention runs on Headwise"


def _stages(prompt_tokens: int, reading: float, writing: float) -> dict[str, float]:
    return {f"reads {prompt_tokens:,} tokens": reading, "writes a token": writing / NEW_TOKENS}


def _fallbacks_in(log: str) -> list[str]:
    return [note for note in re.findall("headwise: (.*)", log) if not note.startswith((_SERVED, "adding"))]


class _Server:
    """It listens on a socket in a private folder, which no other user can reach."""

    def __init__(self, command: Sequence[str], texts: Texts, stack: ExitStack) -> None:
        self._prompt, self._limit = texts.prompt()
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._socket, self._log = folder / "server.sock", folder / "log"
        settings = ["--host", str(self._socket), "-c", str(self._limit + 2 * NEW_TOKENS), "-np", "1"]
        with self._log.open("wb") as log:
            self._process = subprocess.Popen([*command, *settings], stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        stack.callback(self._process.wait)
        stack.callback(self._process.kill)

    def _ask(self, path: str, **body: Any) -> Any:
        """Waits until the model is loaded."""
        while self._process.poll() is None:
            with (
                closing(http.client.HTTPConnection("localhost")) as connection,
                suppress(ConnectionError, FileNotFoundError),
            ):
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.connect(str(self._socket))
                connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
                answer = connection.getresponse()
                if answer.status == http.HTTPStatus.OK:
                    return json.load(answer)
                if answer.status != http.HTTPStatus.SERVICE_UNAVAILABLE:
                    raise RunError(f"llama-server refused the job: {answer.read().decode(errors='replace')}")
            time.sleep(0.1)
        raise RunError("llama-server stopped:\n" + "\n".join(self._log.read_text(errors="replace").splitlines()[-5:]))

    def run(self) -> Outcome:
        facts = self._ask("/v1/models")["data"][0]["meta"]
        tokens = self._ask("/tokenize", content=self._prompt, add_special=True)["tokens"]
        tokens = tokens[: min(self._limit, facts["n_ctx_train"] - 2 * NEW_TOKENS)]
        ask = partial(self._ask, "/completion", prompt=tokens, temperature=0, ignore_eos=True)
        times = ask(n_predict=NEW_TOKENS, cache_prompt=False)["timings"]
        # Apart, since sorting the probabilities takes time. The prompt is still in the cache.
        probabilities = np.zeros(facts["n_vocab"])
        for token in ask(n_predict=1, n_probs=_LIKELIEST)["completion_probabilities"][0]["top_logprobs"]:
            probabilities[token["id"]] = np.exp(token["logprob"])
        reading, writing = times["prompt_ms"] / 1e3, times["predicted_ms"] / 1e3
        log = self._log.read_text(errors="replace")
        return Outcome(
            [probabilities],
            reading + writing,
            megabytes_of(self._process.pid),
            _stages(len(tokens), reading, writing),
            is_served=_SERVED in log,
            fallbacks=_fallbacks_in(log),
        )


class _Completion(Job):
    def __init__(self, path: Path, texts: Texts, is_ours: bool) -> None:
        import llama_cpp

        # The library gives its reasons on stderr, among llama.cpp's own lines. This process has no other job.
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        os.dup2(self._log.fileno(), sys.stderr.fileno())
        if is_ours:
            from ...llama_cpp import enable

            enable()
        (prompt, limit), threads = texts.prompt(), get_num_threads()
        self._model = llama_cpp.Llama(
            str(path), n_ctx=limit + NEW_TOKENS, n_threads=threads, n_threads_batch=threads, verbose=False
        )
        trained = llama_cpp.llama_model_n_ctx_train(self._model.model)
        self._tokens = self._model.tokenize(prompt.encode())[: min(limit, trained - NEW_TOKENS)]
        self._logits = partial(llama_cpp.llama_get_logits_ith, self._model.ctx, -1)

    def run(self) -> np.ndarray:
        self._model.reset()
        start = time.perf_counter()
        self._model.eval(self._tokens)
        logits = np.ctypeslib.as_array(self._logits(), [self._model.n_vocab()]).copy()
        middle = time.perf_counter()
        for step in range(NEW_TOKENS):
            self._model.eval([self._tokens[step % len(self._tokens)]])
        self.stages = _stages(len(self._tokens), middle - start, time.perf_counter() - middle)
        return logits

    def comparable(self, results: np.ndarray) -> list[Any]:
        self._log.seek(0)
        for reason in _fallbacks_in(self._log.read()):
            report_fallback(reason)
        return [results]


def compare_gguf(path: Path, texts: Texts, rounds: int, announce: Announce) -> Verdict:
    job = f"writes {NEW_TOKENS} tokens after {'your' if texts.are_given else 'a sample'} prompt"
    with ExitStack() as stack:
        if sys.platform == "linux" and (server := shutil.which("llama-server")):
            command = [server, "-m", str(path), "-t", str(get_num_threads())]
            wrapper = [sys.executable, "-m", "headwise", "llama", "run", "--"]
            stock, ours = (_Server([*before, *command], texts, stack).run for before in ([], wrapper))
            task, lines = f"llama-server {job}", f"headwise llama run -- llama-server -m {shlex.quote(str(path))}"
        elif find_spec("llama_cpp"):
            stock, ours = (stack.enter_context(Runner(partial(_Completion, path, texts, x))).run for x in (False, True))
            task = f"llama-cpp-python {job}"
            lines = "import headwise.llama_cpp\nheadwise.llama_cpp.enable()  # before you make the Llama"
        else:
            raise RuntimeError("this needs llama-server on the PATH, or Headwise's extra [llama]")
        return Verdict(compare(task, stock, ours, rounds, announce), 8, lines)

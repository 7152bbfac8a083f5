"""Starts llama-server or Ollama on a free local port."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

THROUGH_HEADWISE = (sys.executable, "-m", "headwise", "llama", "run", "--")


class Server:
    def __init__(self) -> None:
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self.port: int = free.getsockname()[1]

    def open(self, path: str, body: Any = None) -> Any:
        data = body and json.dumps(body).encode()
        url = f"http://127.0.0.1:{self.port}/{path}"
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=600)

    def ask(self, path: str, body: Any = None) -> Any:
        with self.open(path, body) as reply:
            return json.load(reply)

    @contextmanager
    def running(self, command: Sequence[Any], environment: dict[str, str], log: Path, health: str) -> Iterator[None]:
        with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, env=environment) as process:
            try:
                while True:
                    if process.poll() is not None:
                        raise RuntimeError(log.read_text())
                    with suppress(OSError):
                        self.ask(health)
                        break
                    time.sleep(0.2)
                yield
            finally:
                process.terminate()


@contextmanager
def llama_server(command: Sequence[Any], log: Path) -> Iterator[Server]:
    server = Server()
    with server.running([*command, "--host", "127.0.0.1", "--port", str(server.port)], dict(os.environ), log, "health"):
        yield server


@contextmanager
def ollama(prefix: Sequence[str], program: Path, model: Path, log: Path, **settings: str) -> Iterator[Server]:
    """With the GGUF file `model` under the name "model". Its own files lie beside `log`."""
    server, home = Server(), log.parent
    own = {
        "OLLAMA_HOST": f"127.0.0.1:{server.port}",
        "OLLAMA_NO_CLOUD": "1",
        "HOME": str(home),
        "no_proxy": "127.0.0.1",
    }
    environment = os.environ | own | settings
    with server.running([*prefix, program, "serve"], environment, log, "api/version"):
        (home / "Modelfile").write_text(f"FROM {model.resolve()}\n")
        subprocess.run(
            [program.absolute(), "create", "model"], cwd=home, env=environment, capture_output=True, check=True
        )
        yield server

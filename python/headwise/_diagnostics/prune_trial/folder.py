"""The pruned model's folder. All its files are written aside first, and take their places only once all are whole.

The old weights go first and the new ones come last, so a folder that a kill leaves between two models does not load.
"""

import json
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers
from huggingface_hub import snapshot_download
from safetensors import safe_open

from ..._inspect.pretrained import Pretrained
from ..._io.files import atomic_path, check_unnamed
from ..._io.log import log
from ...transformers._prune.layout import attention_layers
from ...transformers._prune.surgery import keep_groups

FIGURE = "pruning.png"
_WEIGHTS = Path("model.safetensors")
#: What makes a folder a `SentenceTransformer`, beside the folders that the first of them lists.
_EMBEDDER_FILES = ("modules.json", "config_sentence_transformers.json", "sentence_bert_config.json")
#: A loader would read these, if another model had left them in the folder.
_READ_IF_PRESENT = (
    *_EMBEDDER_FILES,
    *("adapter_config.json", "added_tokens.json", "special_tokens_map.json", "tokenizer.json", "chat_template.jinja"),
    *("generation_config.json", "processor_config.json"),
    *("model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"),
)


def _files_of_embedder(name: str, source: Path) -> list[Path]:
    """Without them sentence-transformers would load the folder with another pooling, and say next to nothing."""
    if not transformers.utils.cached_file(name, _EMBEDDER_FILES[0], _raise_exceptions_for_missing_entries=False):
        return []
    modules = json.loads((source / _EMBEDDER_FILES[0]).read_bytes())
    folders = [module["path"] for module in modules if module["path"]]
    if outside := [x for x in folders if Path(x).is_absolute() or ".." in Path(x).parts]:
        raise ValueError(f"modules.json of {name} names {outside[0]}, which is outside the model's folder")
    if not Path(name).is_dir():
        snapshot_download(name, revision=source.name, allow_patterns=[*_EMBEDDER_FILES, *(f"{x}/*" for x in folders)])
    files = [*(source / x for x in _EMBEDDER_FILES), *(file for x in folders for file in (source / x).rglob("*"))]
    return [file for file in files if file.is_file()]


def _files_in(folder: Path) -> list[Path]:
    return sorted(file.relative_to(folder) for file in folder.rglob("*") if file.is_file())


class Folder:
    """`draft` holds the files until `commit`."""

    def __init__(self, loaded: Pretrained, path: Path, draft: Path, data: Path, force: bool) -> None:
        self._loaded, self._path, self.draft, self._force = loaded, path, draft, force
        self._source = Path(transformers.utils.cached_file(loaded.name, "config.json")).parent
        kind = transformers.AutoTokenizer if loaded.takes == "text" else transformers.AutoImageProcessor
        loaded._load(kind).save_pretrained(draft)  # A tokenizer that has been used would save its truncation.
        copied = _files_of_embedder(loaded.name, self._source)
        for file in copied:
            (target := draft / file.relative_to(self._source)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
        self._inputs = [data, *self._source.iterdir(), *copied]
        later = ["config.json", _WEIGHTS.name, FIGURE, *["generation_config.json"] * loaded.model.can_generate()]
        self._check([*map(Path, later), *_files_in(draft)])

    def _check(self, names: list[Path]) -> None:
        for name in names:
            if (self._path / name).parent.exists():
                check_unnamed(self._path / name, *self._inputs, force=self._force)
        for name in map(Path, _READ_IF_PRESENT):
            if name not in names and (self._path / name).exists():
                raise ValueError(
                    f"{self._path / name} is another model's, and could be loaded with this one; "
                    "move it, or choose another folder"
                )

    def write_model(self, smaller: Any) -> None:
        """The checkpoint is read again, so that the folder has its types and its tensors, and no others."""
        model, report = self._loaded._load(type(smaller), dtype="auto", output_loading_info=True)
        keep_groups(model, [layer.kept for layer in attention_layers(smaller)])
        state = {name: x for name, x in model.state_dict().items() if name not in report["missing_keys"]}
        # Such as BERT's pooler, which its model for masked words does not load.
        unread = set(report["unexpected_keys"])
        for path in self._source.glob("model*.safetensors"):
            with safe_open(path, "pt") as file:
                state |= {name: file.get_tensor(name) for name in unread.intersection(file.keys())}
        if lost := sorted(unread - state.keys()):
            log.warning("%s does not read %s, so the folder lacks them", type(model).__name__, ", ".join(lost))
        model.save_pretrained(self.draft, state_dict=state, max_shard_size=sys.maxsize)

    def commit(self) -> None:
        names = _files_in(self.draft)
        self._check(names)
        with ExitStack() as files:
            for name in sorted(names, key=lambda name: name != _WEIGHTS):  # The stack renames them in reverse.
                (self._path / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.draft / name, files.enter_context(atomic_path(self._path / name)))
            (self._path / _WEIGHTS).resolve().unlink(missing_ok=True)


def check_folder(path: Path, name: str) -> None:
    if path.exists() and not path.is_dir():
        raise ValueError(f"{path} is a file; a transformers model is written to a folder")
    if not path.parent.is_dir():
        raise ValueError(f"{path} cannot be written: there is no folder {path.parent}")
    if path.exists() and Path(name).exists() and path.samefile(name):
        raise ValueError(f"{path} is also an input, and would be overwritten; choose another name")


@contextmanager
def writing_folder(loaded: Pretrained, path: Path, data: Path, force: bool) -> Iterator[Folder]:
    """It checks every file's place before the block runs, and changes nothing if the block fails."""
    is_new = not path.exists()
    try:
        with TemporaryDirectory(prefix=".partial-", dir=path.parent if is_new else path) as draft:
            folder = Folder(loaded, path, Path(draft), data, force)
            yield folder
            folder.commit()
    except BaseException:
        with suppress(OSError):
            for empty in [*sorted(path.rglob("*"), reverse=True), path] * is_new:
                empty.rmdir()
        raise

"""Which files make up a checkpoint: a safetensors file, an index, a folder, or a model on the Hugging Face hub."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import NamedTuple

import huggingface_hub

WHOLE_FILE = "model.safetensors"
INDEX_SUFFIX = ".index.json"
WEIGHTS = [
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.distcp", "*.h5", "*.msgpack", "*.ot", "*.tflite"),
    *("*.onnx", "*.onnx_data", "*.gguf", "*.mlmodel", "*.nemo"),
]
FURTHER_MODULES = "[0-9]*_*"  # sentence-transformers' folders, whose weights are part of the model
SPEAKERS = "spk_dict.pt"  # Qwen's Omni models do not load without it
# Some models hold their weights twice, the second time under this name and with other keys.
_SECOND_COPY = "consolidated"
_NUMBERED = re.compile(r"(?P<stem>.*-)(?P<number>\d+)(?P<rest>-of-(?P<count>\d+)(\..+)?\.safetensors)")


class SourceFiles(NamedTuple):
    files: list[Path]
    index_file: Path | None = None
    places: dict[str, Path] | None = None  # the file that the index gives for each tensor


def fetch(name: str, patterns: list[str]) -> Path:
    """A local path; or else a hub model's folder, with its top-level files that match `patterns` downloaded."""
    if _is_local(name):
        return Path(name)
    folder = _download(name, patterns, ["*/*", f"{_SECOND_COPY}*"])
    return folder if any(folder.glob("*.safetensors")) else _download(name, patterns, ["*/*"])


def fetch_all_but(name: str, ignored: list[str], exceptions: list[str]) -> Path:
    """The same with the files that match none of `ignored`, or one of `exceptions`."""
    if _is_local(name):
        return Path(name)
    _download(name, exceptions, [])
    return _download(name, ["*"], ignored)


def _is_local(name: str) -> bool:
    path = Path(name)
    if name and path.exists():
        return True
    if name.startswith((".", "/")) or name.count("/") > 1 or path.suffix in (".safetensors", ".json"):
        raise FileNotFoundError(f"{name} is missing; check the path")
    return False


def _download(name: str, patterns: list[str], ignored: list[str]) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns=ignored))
    except Exception as error:  # the hub's client passes on the errors of its HTTP library
        cause = str(error).strip().partition("\n")[0]
        raise OSError(f"{name} is no local path, and the Hugging Face hub did not supply it ({cause})") from error


def find_files(path: Path) -> SourceFiles:
    """The files to read. Raises if their names or their index show that they are not the whole checkpoint."""
    if path.is_dir():
        return _find_in_folder(path)
    if path.suffix == ".json":
        return _read_index(path)
    if (numbered := _NUMBERED.fullmatch(path.name)) and int(numbered["count"]) > 1:
        raise ValueError(f"{path} is one of {int(numbered['count'])} files of a checkpoint; pass their folder or index")
    return SourceFiles([path])


def visible_files(folder: Path, pattern: str) -> list[Path]:
    """Hidden files are left out: macOS writes a `._NAME` beside each file on a foreign disk."""
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def further_modules_of(folder: Path) -> list[str]:
    """The patterns of its subfolders that belong to the model."""
    return [FURTHER_MODULES] if (folder / "modules.json").is_file() else []


def _find_in_folder(folder: Path) -> SourceFiles:
    """As in `from_pretrained`, a whole file comes before its index, and the usual names come before others."""
    found = visible_files(folder, "*.safetensors") + visible_files(folder, f"*.safetensors{INDEX_SUFFIX}")
    found = [path for path in found if not path.name.startswith(_SECOND_COPY)] or found
    if not found:
        raise FileNotFoundError(f"{folder} holds no .safetensors file; name a folder with weights in that format")
    indexes = [path for path in found if path.suffix == ".json"]
    if folder / WHOLE_FILE in found and (indexes or (folder / "config.json").exists()):
        return SourceFiles([folder / WHOLE_FILE])
    indexes = [index for index in indexes if index.name == WHOLE_FILE + INDEX_SUFFIX] or indexes
    if len(indexes) > 1:
        raise ValueError(f"{folder} holds several indexes ({', '.join(p.name for p in indexes)}); pass one of them")
    if indexes:
        whole = indexes[0].with_name(indexes[0].name.removesuffix(INDEX_SUFFIX))
        return SourceFiles([whole]) if whole in found else _read_index(indexes[0])
    _check_numbering(found)
    return SourceFiles(found)


def _check_numbering(files: list[Path]) -> None:
    names = {path.name for path in files}
    for path in files:
        if numbered := _NUMBERED.fullmatch(path.name):
            count, digits = int(numbered["count"]), len(numbered["number"])
            series = [f"{numbered['stem']}{number:0{digits}}{numbered['rest']}" for number in range(count + 1)]
            expected = series[:-1] if series[0] in names else series[1:]  # a few writers count from 0
            if missing := [name for name in expected if name not in names]:
                raise FileNotFoundError(f"{path.with_name(missing[0])} is missing; get a whole copy of the checkpoint")


def _read_index(index: Path) -> SourceFiles:
    try:
        places = {name: index.parent / file for name, file in json.loads(index.read_bytes())["weight_map"].items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{index} is truncated, or is not an index with a weight_map ({error})") from error
    if not places:
        raise ValueError(f"{index} lists no tensor in its weight_map; get a whole copy")
    return SourceFiles(sorted(set(places.values())), index, places)

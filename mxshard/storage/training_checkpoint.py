"""The model in a checkpoint of `launch/train.py`, read without the run that saved it."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from mxshard.storage import manifest
from mxshard.storage.checkpoint_files import visible_files
from mxshard.storage.manifest import Manifest, steps_in
from mxshard.storage.quantized_file import is_cast

_METADATA = ".metadata"
_MODEL_KEYS = "training.model.", "optimizer.model."  # under FSDP2, and under ZeRO


def find_step(path: Path) -> Path | None:
    """`path` if it is one step of a run; the newest step if it is a run's folder; or else None.

    Weights in safetensors come first, unless they are an earlier cast.
    """
    if not all(map(is_cast, visible_files(path, "*.safetensors"))):
        return None
    if any(path.glob("*.distcp")):
        return path
    steps = steps_in(path)
    return path / f"step-{max(steps)}" if steps else None


class TrainingCheckpoint:
    """One `step-N` folder.

    Attributes:
        tensors: The masters and buffers, on the meta device.
        model_name: The `--model` of the run, or the sides of the built-in Llama.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._manifest = folder, Manifest.read(folder)
        self._manifest.check_sizes(folder)
        self._manifest.check_contents(folder, [_METADATA])
        self.model_name = str(self._manifest.run.get("model"))
        self.files = [folder / name for name in (manifest.NAME, *self._manifest.sizes)]
        stored = manifest.read_metadata(folder).state_dict_metadata
        self._keys = {
            key.removeprefix(prefix): key
            for key in sorted(stored)
            for prefix in _MODEL_KEYS
            if key.startswith(prefix) and isinstance(stored[key], dcp.TensorStorageMetadata)
        }
        self.tensors = {
            name: torch.empty(stored[key].size, dtype=stored[key].properties.dtype, device="meta")
            for name, key in self._keys.items()
        }

    def check_share(self, rank: int, ranks: int) -> None:
        """Reads this rank's share of the files, and raises if one is damaged."""
        self._manifest.check_contents(self._folder, sorted(self._manifest.sizes)[rank::ranks])

    def load(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Some of `tensors`, whole, on this rank alone."""
        loaded = {name: torch.empty_like(tensor, device="cpu") for name, tensor in tensors.items()}
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
                dcp.load({self._keys[name]: x for name, x in loaded.items()}, checkpoint_id=self._folder, no_dist=True)
        except dcp.CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            raise OSError(f"{self._folder} does not load ({cause!r}); restore it") from error
        return loaded

"""A run's checkpoints: the folders `step-N`, each a torch.distributed.checkpoint with a `run.json` beside its files.

A checkpoint is written as `step-N.partial` and renamed once it is whole. Only then is the one before it removed.
On the CPU, at the same world size, a resumed run repeats the losses exactly.
"""

from __future__ import annotations

import contextlib
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed.checkpoint as dcp

from mxshard.cli.world import Refusal, World
from mxshard.storage import manifest
from mxshard.storage.manifest import STEP, Manifest, steps_in
from mxshard.storage.quantized_file import sync

T = TypeVar("T")

_IDENTITY = ("model", "shapes", "parallel", "precision", "optimizer_state")
_START_AFRESH = "pass another --checkpoint folder to start afresh"
_PARTIAL = re.compile(r"step-\d+\.partial")


def check_folder(folder: Path) -> None:
    """Refuses a path that names one checkpoint, from which a run would start afresh without a word."""
    if (folder.exists() or folder.is_symlink()) and not folder.is_dir():
        raise ValueError(f"--checkpoint {folder} is not a folder; pass the folder that holds, or will hold, step-N")
    holds_files = any(folder.glob("*.distcp"))
    named_as_a_step = STEP.fullmatch(folder.name) or _PARTIAL.fullmatch(folder.name)
    if named_as_a_step and (holds_files or (not folder.exists() and steps_in(folder.parent))):
        raise ValueError(f"--checkpoint {folder} names one step of a run; pass --checkpoint {folder.parent}")
    if holds_files:
        raise ValueError(
            f"--checkpoint {folder} is one step of a run; pass a folder that holds it, or a link to it, as step-N"
        )


def would_remove(folder: Path, path: Path) -> bool:
    """Whether `path` lies in one of the checkpoints of `folder`, which saving replaces."""
    return any(
        place.parent == folder.resolve() and (STEP.fullmatch(place.name) or _PARTIAL.fullmatch(place.name))
        for place in (path.resolve(), *path.resolve().parents)
    )


class Checkpoints:
    """`run` describes this run. A checkpoint is refused if it differs in the model or the mode."""

    def __init__(self, folder: Path, run: dict[str, Any], world: World) -> None:
        self._folder, self._run, self._world = folder, run, world
        world.on_first(lambda: folder.mkdir(parents=True, exist_ok=True))

    def resume(self, state_to_load: Callable[[Collection[str]], dict[str, Any]]) -> int:
        """Loads the newest checkpoint into the state that is made for its keys. Returns its step, or else 0."""
        world = self._world
        step = max(world.together(lambda: steps_in(self._folder)), default=0)
        world.check_same(f"the newest checkpoint in {self._folder}", step)
        if not step:
            return 0
        path = self._path(step)
        saved = self._check(lambda: self._read_manifest(step))
        self._check(lambda: saved.check_contents(path, self._share_of(saved.sizes)))
        keys = self._check(lambda: manifest.read_metadata(path).state_dict_metadata.keys())
        with _refusing(f"{path} does not load"):
            dcp.load(state_to_load(keys), checkpoint_id=path)
        world.say(f"Resumed from {path}")
        before = {"compute": "decoded", "gradients": "exact"} | saved.run  # release 0.1.0 did not record them
        for key, value in self._run.items():
            if before.get(key) != value:
                world.say(f"Note: {key} was {before.get(key)} and is now {value}")
        return step

    def save(self, state: dict[str, Any], step: int) -> None:
        world, draft = self._world, self._path(step).with_suffix(".partial")
        world.on_first(self._remove_partial)
        with _refusing(f"{draft} could not be written"):
            dcp.save(state, checkpoint_id=draft)
        # Rank 0 lists the files for all, since another node's view of a shared folder may lag.
        listed = world.together(lambda: [] if world.rank else [path.name for path in draft.iterdir()])
        names = world.comm.share(listed, world.device)[0]
        own = world.together(lambda: {name: manifest.checksum(draft / name) for name in self._share_of(names)})
        checksums = {name: value for share in world.comm.share(own, world.device) for name, value in share.items()}
        world.on_first(lambda: self._publish(draft, step, checksums))

    def _check(self, action: Callable[[], T]) -> T:
        """Runs `action` on all ranks together. A run has one more way out of a damaged checkpoint."""

        def attempt() -> T:
            try:
                return action()
            except manifest.Damaged as error:
                raise ValueError(f"{error}, or {_START_AFRESH}") from error

        return self._world.together(attempt)

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step}"

    def _share_of(self, names: Collection[str]) -> list[str]:
        """The files whose bytes this rank reads for their checksums."""
        return sorted(names)[self._world.rank :: self._world.size]

    def _read_manifest(self, step: int) -> Manifest:
        """Raises unless this run may continue the one that saved the step."""
        path = self._path(step)
        saved = Manifest.read(path)
        if saved.step not in (None, step):
            raise ValueError(f"{path} holds step {saved.step}; name it step-{saved.step}")
        for key in _IDENTITY:
            if (theirs := saved.run.get(key)) != self._run[key]:
                raise ValueError(f"{path} is of a run with {key} {theirs}, not {self._run[key]}; {_START_AFRESH}")
        saved.check_sizes(path)
        return saved

    def _publish(self, draft: Path, step: int, checksums: dict[str, str]) -> None:
        sizes = {name: (draft / name).stat().st_size for name in sorted(checksums)}
        Manifest(self._run, sizes, step, checksums).write(draft)
        sync(draft)
        draft.rename(self._path(step))
        sync(self._folder)
        for older in map(self._path, set(steps_in(self._folder)) - {step}):
            if (older / manifest.NAME).exists():
                older.rename(older.with_suffix(".partial"))
        self._remove_partial()

    def _remove_partial(self) -> None:
        """Of a link, only the link goes: what it leads to is not this run's."""
        for path in list(self._folder.iterdir()):
            if _PARTIAL.fullmatch(path.name):
                if path.is_symlink():
                    path.unlink()
                else:
                    shutil.rmtree(path)


@contextlib.contextmanager
def _refusing(what: str) -> Iterator[None]:
    """torch.distributed.checkpoint raises a failure of any rank on all of them."""
    try:
        yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise Refusal(f"{what}: {' '.join(repr(cause).split())}") from error

"""A run's checkpoints: the folders `step-N`, each a torch.distributed.checkpoint with a `run.json` beside its files.

A checkpoint is written as `step-N.partial` and renamed once it is whole. Only then is the one before it removed.
"""

from __future__ import annotations

import contextlib
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp

from mxshard.checkpoints.storage import sync
from mxshard.cli.world import Refusal, World

VERSION = 1
_MANIFEST = "run.json"
_IDENTITY = ("model", "shapes", "parallel", "precision")


class Checkpoints:
    """`run` describes this run. A checkpoint is refused if it differs in the model or the mode."""

    def __init__(self, folder: Path, run: dict[str, Any], world: World) -> None:
        self._folder, self._run, self._world = folder, run, world
        world.on_first(lambda: folder.mkdir(parents=True, exist_ok=True))

    def resume(self, state: dict[str, Any]) -> int:
        """Loads the newest checkpoint into `state`, and returns its step: 0 if there is none."""
        step = max(self._world.together(self._steps), default=0)
        self._world.check_same(f"the newest checkpoint in {self._folder}", step)
        if step:
            saved = self._world.together(lambda: self._check(self._path(step)))
            with _refusing(f"{self._path(step)} does not load"):
                dcp.load(state, checkpoint_id=self._path(step))
            self._world.say(f"Resumed from {self._path(step)}")
            for key, value in self._run.items():
                if saved.get(key) != value:
                    self._world.say(f"Note: {key} was {saved.get(key)} and is now {value}")
        return step

    def save(self, state: dict[str, Any], step: int) -> None:
        draft = self._path(step).with_suffix(".partial")
        self._world.on_first(self._remove_partial)
        with _refusing(f"{draft} could not be written"):
            dcp.save(state, checkpoint_id=draft)
        self._world.on_first(lambda: self._publish(draft, step))

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step}"

    def _steps(self) -> list[int]:
        return [int(path.name[5:]) for path in self._folder.iterdir() if re.fullmatch(r"step-[1-9]\d*", path.name)]

    def _check(self, path: Path) -> dict[str, Any]:
        """The description of the run that saved `path`, if this run may continue it."""
        advice = "pass another --checkpoint folder to start afresh"
        try:
            manifest = json.loads((path / _MANIFEST).read_bytes())
            if (version := manifest["version"]) == VERSION:
                run, files = dict(manifest["run"]), dict(manifest["files"])
        except (KeyError, OSError, TypeError, ValueError) as error:
            raise ValueError(f"{path / _MANIFEST} is missing or damaged ({error}); {advice}") from error
        if version != VERSION:
            raise ValueError(f"{path} has format version {version}, and this program reads version {VERSION}; upgrade")
        for key in _IDENTITY:
            if run.get(key) != self._run[key]:
                raise ValueError(f"{path} is of a run with {key} {run.get(key)}, not {self._run[key]}; {advice}")
        for name, size in files.items():
            if not (path / name).is_file() or (path / name).stat().st_size != size:
                raise ValueError(f"{path / name} is missing or truncated; restore it, or {advice}")
        return run

    def _publish(self, draft: Path, step: int) -> None:
        files = {path.name: path.stat().st_size for path in sorted(draft.iterdir())}
        (draft / _MANIFEST).write_text(json.dumps({"version": VERSION, "run": self._run, "files": files}, indent=2))
        sync(draft / _MANIFEST)
        sync(draft)
        draft.rename(self._path(step))
        sync(self._folder)
        for older in map(self._path, set(self._steps()) - {step}):
            if (older / _MANIFEST).exists():
                older.rename(older.with_suffix(".partial"))
        self._remove_partial()

    def _remove_partial(self) -> None:
        for path in self._folder.glob("step-[0-9]*.partial"):
            shutil.rmtree(path)


@contextlib.contextmanager
def _refusing(what: str) -> Iterator[None]:
    """torch.distributed.checkpoint raises a failure of any rank on all of them."""
    try:
        yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise Refusal(f"{what}: {' '.join(repr(cause).split())}") from error

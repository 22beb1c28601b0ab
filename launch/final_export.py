"""`--export`: the folder that a run leaves when its last step is done."""

from __future__ import annotations

import argparse
from collections.abc import Mapping

from language_model import LanguageModel
from parallel import FSDP, Zero
from torch import nn

from mxshard.cli.export_options import first_export_option, layout_options
from mxshard.cli.world import Refusal, World
from mxshard.exporting.contents import check_loadable
from mxshard.exporting.exporter import Exporter, Request, architecture_of
from mxshard.exporting.folder_writer import FILE_SIZE, check_destination
from mxshard.exporting.models.architecture import Architecture, Member, members_of
from mxshard.exporting.models.built_in_llama import llama_architecture
from mxshard.policy.checkpoint_selection import choose_tensors


def check(args: argparse.Namespace, model: LanguageModel) -> None:
    """Refuses before the first step what would fail after the last."""
    if args.export is None:
        if option := first_export_option(args):
            raise ValueError(f"{option} is for an export; pass --export FOLDER too, or leave it out")
        return
    format = layout_options(args).format
    check_destination(args.export, args.overwrite, "--export", "--overwrite")
    others = {
        "--checkpoint": args.checkpoint,
        "--text": args.text,
        "--model": model.folder,
        "--log-file": args.log_file,
    }
    for option, path in others.items():
        if path and path.resolve().is_relative_to(args.export.resolve()):
            raise ValueError(f"{option} {path} is inside --export, which is written whole; name another folder")
    if args.model is not None:
        members = members_of(model.module)
        tensors, modules = {name: each.tensor for name, each in members.items()}, dict(model.module.named_modules())
        architecture = architecture_of(model.module, members)
        cast = choose_tensors(tensors, None, (), modules).cast
        packed = {name for route in architecture.routes if not route.obstacle for name in route.inputs if name in cast}
        check_loadable(architecture, format, packed, not args.dynamic_activations)


def write(args: argparse.Namespace, model: LanguageModel, parallel: FSDP | Zero, world: World) -> None:
    def describe_built_in(_: nn.Module, members: Mapping[str, Member]) -> Architecture:
        return llama_architecture(model.name, {name: member.tensor for name, member in members.items()})

    describe = describe_built_in if args.model is None else architecture_of
    try:
        exporter = Exporter(parallel.source, Request(options=layout_options(args)), describe)
        exporter.write(args.export, args.overwrite, FILE_SIZE, model.tokenizer)
    except (OSError, ValueError) as error:  # all ranks raise these together
        raise Refusal(f"the export failed: {' '.join(str(error).split())}") from error
    world.say(f"{exporter.report}\nWrote {args.export}")

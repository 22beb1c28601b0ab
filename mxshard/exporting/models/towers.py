"""The parts of a multimodal model that are not its language model. Engines build many of them unquantized."""

from __future__ import annotations

import itertools
import re
from typing import Any

from mxshard.exporting.models.architecture import Architecture
from mxshard.policy.selection import modules_of

_IN_A_TOWER = "engines load towers and projectors only in BF16"
_PART_OF_A_MULTIMODAL_CONFIG = re.compile(r"(text|llm|vlm|thinker|vision|audio)\w*_config")
_LANGUAGE_MODEL = re.compile(r"(.*\.)?(language_model|text_model|llm)")
_TOWER = re.compile(r"(?!.*\.\d+\.).*(vision|visual|image|audio|speech|projector)[^.]*")  # outside the numbered layers


def with_towers(architecture: Architecture, model: Any) -> Architecture:
    """Lists the towers of one of transformers' models, and keeps their weights from being stored quantized."""
    if not (towers := _towers_of(model)):
        return architecture
    routes = []
    stored: dict[str, list[list[str]]] = {}  # the paths of each tower's stored modules
    for route in architecture.routes:
        if tower := next((each for each in towers if route.inputs[0].startswith(f"{each}.")), None):
            stored.setdefault(tower, []).extend(key.split(".")[:-1] for key in route.outputs)
        routes.append(route._replace(obstacle=route.obstacle or _IN_A_TOWER) if tower else route)
    stored_names = map(_common_module, stored.values())
    return architecture._replace(routes=routes, towers=tuple(filter(None, [*stored, *stored_names])))


def _common_module(paths: list[list[str]]) -> str:
    shared = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    return ".".join(parts[0] for parts in shared)


def _towers_of(model: Any) -> list[str]:
    """What lies beside the language model, but for the head; and what lies in it under a tower's name."""
    if not any(_PART_OF_A_MULTIMODAL_CONFIG.fullmatch(key) and part for key, part in vars(model.config).items()):
        return []
    modules = modules_of(model)
    decoder = model.get_decoder()
    language_model = next(filter(_LANGUAGE_MODEL.fullmatch, modules), None)
    language_model = language_model or next((name for name, module in modules.items() if module is decoder), "")
    towers = []
    for name in modules:
        parent, _, leaf = name.rpartition(".")
        holds_the_language_model = f"{language_model}.".startswith(f"{name}.") or not name
        is_beside_it = bool(language_model) and (not parent or language_model.startswith(f"{parent}."))
        if not holds_the_language_model and leaf != "lm_head" and (is_beside_it or _TOWER.fullmatch(name)):
            towers.append(name)
    return towers

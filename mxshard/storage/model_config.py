"""A transformers model's `config.json`, and why no model can be built from it."""

from __future__ import annotations

import json
import textwrap
from pathlib import Path
from typing import Any

SIZES = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size"


def read_fields(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}); repair it, or get a whole copy") from error
    if not isinstance(fields, dict):
        raise ValueError(f"{path} holds no JSON object; pass a model's config.json")
    return fields


def why_it_does_not_build(error: Exception, fields: dict[str, Any]) -> str:
    """One line. transformers takes sizes and names unchecked, so its own error may not say which field is wrong."""
    for size in SIZES:
        if isinstance(fields.get(size), int) and fields[size] < 1:
            return f"{size} is {fields[size]}; make it at least 1"
    name = error.args[0] if isinstance(error, KeyError) and error.args else getattr(error, "name", None)
    if isinstance(error, (AttributeError, KeyError)) and name and (field := _field_with(name, fields)):
        return f"{field} is {name!r}, which transformers does not know"
    says_why = isinstance(error, (ImportError, OSError, ValueError))
    return textwrap.shorten(str(error) if says_why else f"{type(error).__name__}: {error}", 500, placeholder=" ...")


def _field_with(value: object, fields: dict[str, Any]) -> str | None:
    for name, each in fields.items():
        if each == value:
            return name
        if isinstance(each, dict) and (inner := _field_with(value, each)):
            return f"{name}.{inner}"
    return None

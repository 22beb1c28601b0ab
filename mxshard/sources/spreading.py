"""`spread_masters`: choosing the seed with which masters that were quantized before are spread."""

from __future__ import annotations

import torch.distributed as dist

from mxshard.formats.recipe import SQUARE, Recipe
from mxshard.runtime.checks import check_int, check_recipe
from mxshard.sources.view import Source, view_of
from mxshard.weights.masters import local_part
from mxshard.weights.starts.preparing import SEED
from mxshard.weights.starts.samples import sample_of_runs, was_quantized


def spread_masters(
    source: Source, *, seed: int = 0, recipe: Recipe | None = None, group: dist.ProcessGroup | None = None
) -> list[str]:
    """Sets the seed of the places to which quantized masters are moved, inside their rounding intervals.

    mxshard moves those that it casts before their first update, with or without this call. Call it on every rank.

    Args:
        source: A model, sharded or not, or a `ZeroOptimizer`, as for `export`.
        recipe: For a source that does not train with one yet. By default, `SQUARE`.
        group: As for `export`.

    Returns:
        The names of the trained weights that look quantized.
    """
    view = view_of(source, group)

    def find() -> set[str]:
        check_int("seed", seed, 0)
        check_recipe(recipe or SQUARE)
        found = set()
        for name, param in view.model.named_parameters():
            master = view.master_of(param)
            if param.requires_grad and param.dim() > 1 and not master.values.is_meta:
                runs = sample_of_runs(local_part(master.values).contiguous()).float().cpu()
                if was_quantized(runs, master.recipe or recipe or SQUARE):
                    found.add(name)
        return found

    found = view.on_any_rank(view.together(find, lambda _: {"seed": seed}))
    for module in view.model.modules():
        vars(module)[SEED] = seed
    return [name for name, _ in view.model.named_parameters() if name in found]

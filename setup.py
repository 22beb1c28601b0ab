"""mxshard's dependencies. The rest of its description is in pyproject.toml.

They are computed because no static marker tells the builds of torch apart. The CPU build brings no Triton, so mxshard
must ask for it. The ROCm build brings its own under another name, and `triton` would overwrite that one's files.
"""

import importlib.metadata
import re
import site
import sys

from setuptools import setup

DEPENDENCIES = ["einops>=0.8", "huggingface_hub>=0.34", "numpy>=1.26", "safetensors>=0.6", "torch>=2.11", "tqdm>=4.60"]
OTHER_TRITON = re.compile(r"pytorch.triton(.rocm|.xpu)?|triton.(rocm|xpu)")


def has_another_triton() -> bool:
    # While pip builds, it takes the environment's own folders off sys.path.
    folders = [*sys.path, *site.getsitepackages(), *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)]
    return any(OTHER_TRITON.fullmatch(each.name or "") for each in importlib.metadata.distributions(path=folders))


setup(install_requires=DEPENDENCIES if has_another_triton() else [*DEPENDENCIES, "triton>=3.6"])

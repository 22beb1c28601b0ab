"""The docs' examples run, and their links lead somewhere."""

import re

import pytest
import torch
from programs import ROOT, examples_of, torchrun

import mxshard as mx

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# test_install.py also runs the README's example. tests/integrations/ runs those of frameworks.md, one at a time.
EXAMPLES = [
    pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name == "README.md"))
    for page in PAGES
    if examples_of(page) and page.name != "frameworks.md"
]


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, tmp_path, monkeypatch):
    script = examples_of(page)
    monkeypatch.chdir(tmp_path)
    if "torchao" in script:
        pytest.importorskip("torchao")
    if name := re.search(r'load_quantized\("(.+?)"\).*?tensors\["(.+?)"\]', script, re.DOTALL):
        mx.save_quantized(name[1], {name[2]: mx.quantize(torch.ones(32, 32))})
    if "init_process_group" in script:
        (tmp_path / "example.py").write_text(script)
        torchrun(3, "example.py", cwd=tmp_path, PYTHONPATH=ROOT).ok()
    else:
        exec(compile(script, page.name, "exec"), {})


def test_every_framework_example_has_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests/integrations").glob("*.py"))
    sections = (ROOT / "docs/frameworks.md").read_text().split("\n## ")
    examples = {section.partition("\n")[0]: count for section in sections if (count := section.count("```python"))}
    assert examples == dict.fromkeys(re.findall(r'run_example\("(.+?)"', tests), 1)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_public_name_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in mx.__all__ if not re.search(rf"\b{name}\b", text)] == []

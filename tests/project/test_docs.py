"""The docs' examples run, and their links lead somewhere."""

import re

import pytest
import torch
from programs import ROOT, blocks_of, torchrun
from readme import run_job, save_stand_in

import mxshard as mx

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# The README has tests of its own below. tests/integrations/ runs the examples of frameworks.md, one at a time.
EXAMPLES = [page for page in PAGES if blocks_of(page) and page.name not in ("README.md", "frameworks.md")]


def test_the_readme_job_on_a_stand_in(tmp_path):
    save_stand_in(tmp_path)
    trained, loaded = run_job(tmp_path, PYTHONPATH=ROOT)
    assert "Cast to MXFP8: 7" in trained and loaded.strip()


@pytest.mark.slow
def test_the_readme_job_on_the_hub_model(tmp_path):
    trained, loaded = run_job(tmp_path, PYTHONPATH=ROOT, HF_HUB_OFFLINE=0)
    assert "Cast to MXFP8: 210" in trained and "The ship's cat is called Mantissa." in loaded


@pytest.mark.parametrize("page", EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    script = "\n".join(blocks_of(page))
    monkeypatch.chdir(tmp_path)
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


def test_the_readme_links_to_every_page():
    text = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"]({page.relative_to(ROOT).as_posix()})" not in text] == []


def test_every_public_name_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in mx.__all__ if not re.search(rf"\b{name}\b", text)] == []

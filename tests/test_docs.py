"""The pages' examples run, their links resolve, and every config key is explained."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

import perceptron_torch
from perceptron_torch.data.settings import DataSettings
from perceptron_torch.training.settings import ModelSettings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page, cli):
    text, names = page.read_text(encoding="utf-8"), {}
    for language, code in re.findall(r"```(python|yaml)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        else:
            Path("example.yaml").write_text(code)
            cli(f"{'compare' if 'contenders' in code else 'train'} --config example.yaml")
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / (target or page.name)
        assert linked.exists(), target
        headings = (
            re.findall("^#+ (.*)", linked.read_text(encoding="utf-8"), re.M) if anchor else [""]
        )
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_key_is_documented():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    for group, settings in ("data", DataSettings), ("model", ModelSettings):
        assert [f.name for f in fields(settings) if f"`{group}.{f.name}`" not in text] == []


def test_every_public_name_is_listed_and_has_an_example():
    listed = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    for name in set(perceptron_torch.__all__) - {"functional"}:
        assert f"`{name}" in listed and ">>>" in getattr(perceptron_torch, name).__doc__, name
    assert "margin: Rule:" in perceptron_torch.PerceptronModule.__doc__

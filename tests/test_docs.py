"""The examples in the README, the manual and the docstrings."""

import doctest
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdsim

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if EXAMPLE.search(page.read_text(encoding="utf-8"))
]


@pytest.mark.parametrize("name", sorted(set(jdsim.__all__) - {"Measure"}))
def test_docstring(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"jax": jax, "jnp": jnp, "np": np, **vars(jdsim)}
    test = doctest.DocTestParser().get_doctest(getattr(jdsim, name).__doc__, names, name, None, 0)
    results = doctest.DocTestRunner().run(test)
    assert results.attempted
    assert not results.failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, capsys, tmp_path, monkeypatch):
    """Examples run in order, and a comment after `print(...)` is what it prints."""
    monkeypatch.chdir(tmp_path)
    program = "".join(EXAMPLE.findall(page.read_text(encoding="utf-8")))
    exec(program, {"__name__": "__main__"})
    promised = re.findall(r"^print\(.*\)  # (.*)$", program, re.MULTILINE)
    assert capsys.readouterr().out.splitlines() == promised

"""The examples in the README, the manual and the docstrings."""

import doctest
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from cases import assert_close, gaussian
from flax import nnx

import jdsim
from jdsim import models, stats
from jdsim.selftest import reference

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if EXAMPLE.search(page.read_text(encoding="utf-8"))
]


DOCUMENTED = {
    name: getattr(module, name)
    for module in (jdsim, models, stats)
    for name in module.__all__
    if name not in ("Measure", "stats", "Diagnosis", "Interval", "NoiseCeiling", "PermutationTest")
}


@pytest.mark.parametrize("name", DOCUMENTED)
@pytest.mark.slow
def test_docstring(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    modules = {"jax": jax, "jnp": jnp, "np": np, "nnx": nnx, "xarray": xarray, "models": models}
    names = modules | DOCUMENTED
    test = doctest.DocTestParser().get_doctest(DOCUMENTED[name].__doc__, names, name, None, 0)
    results = doctest.DocTestRunner().run(test)
    assert results.attempted
    assert not results.failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_page(page, capsys, tmp_path, monkeypatch):
    """Examples run in order, and a comment after `print(...)` is what it prints."""
    monkeypatch.chdir(tmp_path)
    program = "".join(EXAMPLE.findall(page.read_text(encoding="utf-8")))
    exec(program, {"__name__": "__main__"})
    promised = re.findall(r"^print\(.*\)  # (.*)$", program, re.MULTILINE)
    assert capsys.readouterr().out.splitlines() == promised


@pytest.mark.slow
def test_the_loss_on_stacks_of_tokens_against_float64():
    page = (ROOT / "docs/train-with-dcka.md").read_text(encoding="utf-8")
    names = {"jax": jax, "dcka_loss": jdsim.dcka_loss}
    exec(re.search(r"^def feature_loss.*?\n\n\n", page, re.DOTALL | re.MULTILINE)[0], names)
    student, embeddings = gaussian(3, 4, 16, 10), gaussian(4, 16, 6, seed=1)
    teacher = np.tanh(student + gaussian(3, 4, 16, 10, seed=2))[..., :7]
    real = np.arange(16) < np.array([[16], [9], [12], [5]])

    def wanted(student):
        pairs = zip(student[:, real], teacher[:, real], strict=True)
        return 1 - np.mean([reference.dcka(*p, embeddings[real], debiased=True) for p in pairs])

    padded, mask = np.where(real[..., None], student, np.nan), np.int32(real)
    loss, gradient = jax.jit(jax.value_and_grad(names["feature_loss"]))(
        padded, teacher, embeddings, mask
    )
    assert_close(loss, wanted(student), 1e-5)
    step = 1e-5 * np.float64(gaussian(*student.shape, seed=3))
    slope = (wanted(student + step) - wanted(student - step)) / 2
    assert_close(np.vdot(gradient, step) / slope, 1, 2e-3)


def test_the_api_page_lists_every_top_level_name():
    listed = re.findall(r":: (?:jdsim\.)?(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert set(jdsim.__all__) - {"stats"} <= set(listed)

"""That the self-test notices a wrong value. CI runs the whole of it."""

from dataclasses import dataclass

import jax
import pytest
from typer.testing import CliRunner

import jdsim
from jdsim.cli.app import app
from jdsim.linalg import inner_table
from jdsim.linalg.guards import with_gradient_of
from jdsim.selftest import run


@pytest.mark.parametrize(
    ("fault", "status"),
    [(lambda c: c, 0), (lambda c: c + 1e-3, 1), (lambda c: with_gradient_of(c, 1.01 * c), 1)],
    ids=["none", "value", "gradient"],
)
@pytest.mark.slow
def test_the_exit_status(fault, status, monkeypatch):
    @dataclass(frozen=True, kw_only=True, repr=False)
    class CKA(jdsim.CKA):  # the reference is found by this name
        def score(self, a, b):
            return fault(super().score(a, b))

    measure = CKA()
    arrays = run._made_up(30, 5, 4)
    check = "CKA", (30, 5, 4), 1e-5, lambda: run._errors(measure, arrays)
    monkeypatch.setattr(run, "_checks", lambda: [check])
    monkeypatch.setattr(run, "_SMALL_TIMED", [])
    monkeypatch.setattr(run, "_SMALL_TABLES", [])
    result = CliRunner().invoke(app, ["selftest", "--small"], catch_exceptions=False)
    assert result.exit_code == status
    assert ("**WRONG**" in result.output) == bool(status)
    assert jax.devices()[0].device_kind in result.output


@pytest.mark.parametrize("factor", [1, 1.001])
@pytest.mark.slow
def test_a_wrong_order_of_summation_is_noticed(factor, monkeypatch, capsys):
    by_tiles = inner_table._by_tiles
    monkeypatch.setattr(inner_table, "_by_tiles", lambda *sides: factor * by_tiles(*sides))
    assert run._print_tables([(2, 600, 16)]) == (factor == 1)
    wrong = [line for line in capsys.readouterr().out.splitlines() if "WRONG" in line]
    assert all("tiles" in line for line in wrong)

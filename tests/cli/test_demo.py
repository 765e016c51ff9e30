import re

import matplotlib.image
import pytest
from typer.testing import CliRunner

from jdsim.cli.app import app


@pytest.mark.slow
def test_demo_trains_compares_and_draws(tmp_path):
    picture = tmp_path / "[red]层 a$b$.png"
    result = CliRunner().invoke(app, ["demo", "--plot", str(picture)], catch_exceptions=False)
    assert result.exit_code == 0
    assert [float(a) > 90 for a in re.findall(r"([\d.]+)% of", result.output)] == [True] * 3
    assert re.search(r"dCKA +dCKA +dRSA *\n.* CKA +pixels +baseline +RSA +pixels", result.output)
    assert len(re.findall(r"\d\.\d\d ±\d\.\d\d", result.output)) == 3 * 4 * 5
    assert str(picture) in result.output
    assert matplotlib.image.imread(picture).std() > 0.1


@pytest.mark.parametrize(("name", "cause"), [("no/a.png", "no folder"), ("a.txt", "format")])
def test_a_bad_path_is_refused_before_training(tmp_path, name, cause):
    result = CliRunner().invoke(app, ["demo", "--plot", str(tmp_path / name)])
    assert result.exit_code == 1
    assert cause in result.output
    assert len(result.output.splitlines()) == 1

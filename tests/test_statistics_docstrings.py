"""The examples of the statistics that the top level does not export."""

import doctest

import jax
import numpy as np
import pytest
import xarray

import jdsim
from jdsim import models
from jdsim.models.null import random_network_scores
from jdsim.stats import protocols
from jdsim.stats.intervals import sweep_intervals
from jdsim.stats.null import null_test

FUNCTIONS = [getattr(protocols, name) for name in protocols.__all__]
FUNCTIONS += [null_test, random_network_scores, sweep_intervals]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_docstring(function):
    name = function.__name__
    names = {
        "jax": jax,
        "np": np,
        "xarray": xarray,
        **vars(jdsim),
        "models": models,
        name: function,
    }
    test = doctest.DocTestParser().get_doctest(function.__doc__, names, name, None, 0)
    results = doctest.DocTestRunner().run(test)
    assert results.attempted
    assert not results.failed

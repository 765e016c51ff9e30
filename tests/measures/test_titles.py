"""A result's title names the exact variant of its measure."""

import numpy as np
import pytest
from cases import triple

from jdsim import CKA, CKNNA, DCKA, DRSA, RSA, Deconfounded, Predictivity, sweep

X, _, Z = triple(p=4, p0=3)


def title(measure):
    return sweep({"x": X}, inputs=Z, measure=measure).attrs["title"]


@pytest.mark.parametrize(
    ("measure", "words"),
    [
        (CKA(), "CKA"),
        (DCKA(method="eigh", max_bytes=1e6), "dCKA"),
        (DRSA(intercept=False), "dRSA, no intercept"),
        (CKA(kernel="rbf", bandwidth=0.5), "CKA, rbf kernel, bandwidth=0.5"),
        (Deconfounded(CKA(debiased=True), directions=2), "dCKA, debiased, 2 directions removed"),
        (Deconfounded(CKNNA(k=5), directions=1), "dCKNNA, k=5, 1 direction removed"),
        (Deconfounded(RSA(correlation="pearson")), "deconfounded RSA, pearson correlation"),
        # This is not DCKA(kernel="rbf"), and must not have its title.
        (Deconfounded(CKA(kernel="rbf")), "deconfounded CKA, rbf kernel"),
    ],
)
def test_wording(measure, words):
    assert title(measure) == words


@pytest.mark.slow
def test_long_options_that_differ_give_titles_that_differ():
    assert len({title(Predictivity(groups=np.arange(60) // k)) for k in (2, 3)}) == 2

"""A result's title names the exact variant of its measure."""

import numpy as np
import pytest
from cases import triple

from jdsim import CCA, CKA, CKNNA, DCKA, DRSA, RSA, Deconfounded, MutualKNN, Predictivity, sweep
from jdsim.core.options import title


@pytest.mark.parametrize(
    ("variant", "words"),
    [
        (DCKA(method="eigh", max_bytes=1e6), "dCKA, pixels"),
        (CKA(kernel="rbf", bandwidth=0.5), "CKA, rbf kernel, bandwidth=0.5"),
        (
            Deconfounded(CKA(debiased=True), directions=5),
            "dCKA, debiased, pixels, 5 directions removed",
        ),
        (Deconfounded(CKNNA(k=5), directions=1), "dCKNNA, k=5, pixels, 1 direction removed"),
        (Deconfounded(RSA(correlation="pearson")), "deconfounded RSA, pearson correlation, pixels"),
    ],
)
def test_wording(variant, words):
    assert title(variant, "pixels") == words


def test_measures_that_differ_have_titles_that_differ():
    plain = [CKA(kernel="rbf"), CKA(kernel="rbf", bandwidth=2), CKA(debiased=True), RSA(), CCA()]
    plain += [CCA(variance=0.99), CCA(weighted=True), MutualKNN(), MutualKNN(k=3), Predictivity()]
    plain += [Predictivity(ridge=0), *(Predictivity(groups=np.arange(60) // k) for k in (2, 3))]
    own = [DCKA(), DCKA(psd=False), DCKA(kernel="rbf"), DRSA(intercept=True), DRSA(intercept=False)]
    measures = [*plain, *own, *(Deconfounded(m, directions=k) for m in plain[:8] for k in (0, 2))]
    assert len(set(map(title, measures))) == len(measures)


def test_a_result_carries_its_title():
    assert sweep({"x": triple()[0]}, measure=CKA()).attrs["title"] == "CKA"

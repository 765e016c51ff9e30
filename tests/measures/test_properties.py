"""What must hold for any data, on seeded draws of varied rank, spectrum and tails."""

import numpy as np
import pytest
from cases import MEASURES, ROUTES, assert_close, expected, tolerance
from scipy.stats import ortho_group

from jdsim import DCKA

DRAWS = 12


def draws(n=60, widths=(20, 20, 8)):
    for seed in range(DRAWS):
        rng = np.random.default_rng(seed)
        shared = rng.standard_t(rng.choice([3, 30]), (n, 6))

        def view(width, rng=rng, shared=shared):
            mixed = shared @ rng.standard_normal((6, width))
            mixed += rng.uniform(0.3, 2) * rng.standard_normal((n, width))
            activation = rng.choice([np.tanh, np.abs, np.positive])
            return activation(mixed) * np.arange(1, width + 1) ** -rng.uniform(0, 1)

        yield rng, *(view(width).astype(np.float32) for width in widths)


@pytest.mark.parametrize("measure", MEASURES, ids=repr)
@pytest.mark.slow
def test_invariances(measure):
    never_negative = getattr(measure, "psd", True) and not getattr(measure, "debiased", True)
    for rng, *arrays in draws():
        x, y, z = arrays
        wanted, order = expected(measure, x, y, z), rng.permutation(len(x))
        variants = {
            "rotated (Proposition 3.1)": [
                a @ ortho_group.rvs(a.shape[1], random_state=rng) for a in arrays
            ],
            "scaled (Proposition 3.2)": [a * 10 ** rng.uniform(-8, 8) for a in arrays],
            "swapped": [y, x, z],
            "permuted": [a[order] for a in arrays],
        }
        for name, variant in variants.items():
            score = measure(*variant)
            assert abs(score - wanted) <= tolerance(measure), name
            assert (0 if never_negative else -1) <= score <= 1


@pytest.mark.parametrize(
    ("n", "widths"), [(60, (20, 20, 8)), (30, (25, 9, 40)), (520, (9, 9, 530))]
)
@pytest.mark.slow
def test_routes_agree(n, widths):
    for _, x, y, z in draws(n, widths):
        by_eigh, by_lowrank, by_polynomial = (DCKA(method=route)(x, y, z) for route in ROUTES)
        assert_close(by_lowrank, by_eigh, 1e-5)
        assert_close(by_polynomial, by_eigh, 1e-4)

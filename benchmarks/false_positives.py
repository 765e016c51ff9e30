"""How often `calibrate` puts unrelated layers above chance, for docs/calibration.md."""

import argparse

import jax
import numpy as np
from calibration import percent, print_row

import jdsim
from jdsim.stats import calibrate

ROWS, WIDTHS, INPUT_WIDTH, GROUP_ROWS = 60, (8, 32, 256), 32, 5
# With 39 orders, 0.05 is one of the possible p-values.
ORDERS = 39
GROUPS = np.arange(ROWS) // GROUP_ROWS


def noise(rng, width, grouped=False):
    own = rng.standard_normal((ROWS, width), np.float32)
    return own + rng.standard_normal((ROWS, width), np.float32)[GROUPS] if grouped else own


def layers(rng, inputs=None, grouped=False):
    """Noise or, with `inputs`, noise plus a random linear map of them with the same variance."""

    def layer(width):
        weights = rng.standard_normal((INPUT_WIDTH, width), np.float32) / INPUT_WIDTH**0.5
        return noise(rng, width, grouped) + (0 if inputs is None else inputs @ weights)

    return {width: layer(width) for width in WIDTHS}


def independent(rng, grouped=False):
    inputs = noise(rng, INPUT_WIDTH, grouped)
    return layers(rng, grouped=grouped), layers(rng, grouped=grouped), inputs


def in_groups(rng):
    return independent(rng, grouped=True)


def one_from_inputs(rng):
    inputs = noise(rng, INPUT_WIDTH)
    return layers(rng, inputs), layers(rng), inputs


def both_from_inputs(rng):
    inputs = noise(rng, INPUT_WIDTH)
    return layers(rng, inputs), layers(rng, inputs), inputs


def binary(rng):
    xs, ys = ({w: np.float32(noise(rng, w) > -0.5) for w in WIDTHS} for _ in "xy")
    # A row of zeros would have no neighbours.
    return *({w: np.insert(x, 0, 1, axis=1) for w, x in side.items()} for side in (xs, ys)), None


@jax.jit
def residual(x, inputs):
    return jdsim.project_psd(jdsim.deconfound(jdsim.gram(x), jdsim.gram(inputs)))


def residuals(rng):
    """The short cut that `calibrate` does not take: deconfound once, and shuffle what is left."""
    *sides, inputs = independent(rng)
    return *({w: residual(x, inputs) for w, x in side.items()} for side in sides), None


CKA, DCKA = {"measure": jdsim.CKA()}, {"measure": jdsim.DCKA()}
SETTINGS = [
    ("independent", "CKA", independent, CKA),
    ("independent", "dCKA", independent, DCKA),
    ("`xs` follow the inputs", "dCKA", one_from_inputs, DCKA),
    ("in groups, with `groups`", "CKA", in_groups, CKA | {"groups": GROUPS}),
    ("in groups, with `groups`", "dCKA", in_groups, DCKA | {"groups": GROUPS}),
    ("independent and binary", "mutual k-NN", binary, {"measure": jdsim.MutualKNN()}),
    ("in groups, without `groups`", "CKA", in_groups, CKA),
    ("both sides follow the inputs", "dCKA", both_from_inputs, DCKA),
    ("independent", "shuffled residuals", residuals, {"measure": jdsim.CKA(kernel="precomputed")}),
]


def rates(rng, draw, options, trials):
    def trial(seed):
        xs, ys, inputs = draw(rng)
        key = jax.random.key(seed)
        result = calibrate(xs, ys, inputs=inputs, key=key, permutations=ORDERS, **options)
        above, adjusted = result.calibrated.values > 0, result.adjusted_pvalue.values <= 0.05
        return above.mean(), above.any(), adjusted.any(), result.summary_calibrated.item() > 0

    cells, *others = np.transpose([trial(seed) for seed in rng.integers(2**31, size=trials)])
    return f"{100 * cells.mean():.1f} ± {100 * cells.std() / trials**0.5:.1f}", *map(
        percent, others
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, help="counted from 0; by default all")
    parser.add_argument("--trials", type=int, default=500, help="data sets for each row")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print_row("layers", "measure", "a cell", "any cell", "any adjusted", "the maximum")
    for index in options.rows or range(len(SETTINGS)):
        data, name, *setting = SETTINGS[index]
        rng = np.random.default_rng([options.seed, index])
        print_row(data, name, *rates(rng, *setting, options.trials))


if __name__ == "__main__":
    main()

"""How often tests reject where the answer is known. Prints tables of calibration.md."""

import argparse

import jax
import numpy as np
from calibration import percent, print_row

import jdsim
from jdsim import CKA, DCKA, DRSA, Deconfounded
from jdsim.stats import calibrate

INPUT_WIDTH, GROUP_ROWS = 16, 5
# With 39 orders, 0.05 is one of the possible p-values.
ORDERS = 39
MEASURES = {
    "debiased dCKA": DCKA(debiased=True),
    "the same, 5 directions": Deconfounded(CKA(debiased=True), directions=5),
    "dCKA": DCKA(),
    "dCKA, RBF": DCKA(kernel="rbf"),
    "dRSA": DRSA(),
    "dRSA, Euclidean": DRSA(distance="euclidean"),
    "dRSA, correlation": DRSA(distance="correlation"),
    "deconfounded Procrustes": Deconfounded(jdsim.Procrustes()),
    "debiased CKA": CKA(debiased=True),
}
WITHOUT_TEST = "dRSA, correlation", "deconfounded Procrustes"
# The weight of the inputs in x and in y, and that of a part which the two share beside them.
KINDS = {
    "independent": (0, 0, 0),
    "x follows": (1, 0, 0),
    "y follows": (0, 1, 0),
    "both follow": (1, 1, 0),
    "both, and share more": (1, 1, 0.5),
}


def noise(rng, n, width, grouped):
    """Rows of a group correlate by 0.5."""
    own, of_groups = rng.standard_normal((2, n, width), np.float32)
    return (own + of_groups[np.arange(n) // GROUP_ROWS]) / 2**0.5 if grouped else own


def draw(rng, n, widths, kind, grouped):
    """Each layer is its own noise at 0.5, plus the inputs and the shared part, each turned."""
    inputs, shared = (noise(rng, n, INPUT_WIDTH, grouped) for _ in range(2))
    *weights, weight_of_shared = KINDS[kind]

    def turned(part, width):
        rotation = np.linalg.qr(rng.standard_normal((width, INPUT_WIDTH), np.float32))[0]
        return part @ rotation.T * (width / INPUT_WIDTH) ** 0.5

    def layer(weight, width):
        signal = weight * turned(inputs, width) + weight_of_shared * turned(shared, width)
        return signal + noise(rng, n, width, grouped) / 2

    return *({width: layer(weight, width) for width in widths} for weight in weights), inputs


def new_key(rng):
    return jax.random.key(rng.integers(2**31))


def options(n, name, grouped):
    groups = np.arange(n) // GROUP_ROWS if grouped else None
    return {"measure": MEASURES[name], "groups": groups}


def of_pairs(rng, name, n, width, grouped, kinds, trials):
    """For each kind, the percentage that `permutation_test` rejects, and any that it refuses."""

    def pvalue(x, y, inputs, key):
        given = options(n, name, grouped) | {"key": key, "resamples": ORDERS}
        try:
            return jdsim.permutation_test(x[width], y[width], inputs, **given).pvalue
        except ValueError as error:
            if "untrained" not in str(error):
                raise
            return np.nan

    # Under jit a refusal is NaN, and so is the test that shuffles x.
    test = pvalue if name in WITHOUT_TEST else jax.jit(pvalue)
    for kind in kinds:
        each = ((*draw(rng, n, [width], kind, grouped), new_key(rng)) for _ in range(trials))
        found = np.array([test(*arguments) for arguments in each])
        refused = f" ({100 * np.isnan(found).mean():.0f} refused)" * int(np.isnan(found).any())
        yield f"{100 * np.mean(found < 0.0501):.1f}{refused}"


def of_tables(rng, name, kind, trials):
    def trial():
        xs, ys, inputs = draw(rng, 60, (16, 32, 256), kind, False)
        own = options(60, name, False) | {"key": new_key(rng)}
        result = calibrate(xs, ys, inputs=inputs, permutations=ORDERS, progress=False, **own)
        above, adjusted = result.above_chance.values, result.adjusted_pvalue.values <= 0.05
        return above.mean(), above.any(), adjusted.any(), result.summary_calibrated.item() > 0

    cells, *others = np.transpose([trial() for _ in range(trials)])
    error = 100 * cells.std() / trials**0.5
    return f"{100 * cells.mean():.1f} ± {error:.1f}", *map(percent, others)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["pairs", "groups", "tables"])
    parser.add_argument("measures", nargs="*", help=f"of {list(MEASURES)}; by default all")
    parser.add_argument("--rows", type=int, default=60)
    parser.add_argument("--widths", type=int, nargs="+", default=[256, 16])
    parser.add_argument("--kinds", nargs="+", choices=list(KINDS), default=list(KINDS))
    parser.add_argument("--trials", type=int, default=100, help="data sets for each cell")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    for name in given.measures or MEASURES:
        rng = np.random.default_rng([given.seed, list(MEASURES).index(name)])
        if given.table == "tables":
            for kind in ("independent", "both follow")[: 1 + MEASURES[name].deconfounded]:
                print_row(name, kind, *of_tables(rng, name, kind, given.trials))
            continue
        for width in given.widths:
            setting = name, given.rows, width, given.table == "groups"
            print_row(*setting[:3], *of_pairs(rng, *setting, given.kinds, given.trials))


if __name__ == "__main__":
    main()

"""How often intervals cover and tests reject. Prints tables of calibration.md."""

import argparse

import jax
import numpy as np

import jdsim

MEASURES = {
    "CKA": jdsim.CKA(),
    "dCKA": jdsim.DCKA(),
    "RSA": jdsim.RSA(),
    "dRSA": jdsim.DRSA(),
}
NARROW, WIDE = 8, 256
# Student's degrees of freedom. With 3, the fourth moment is infinite.
TAILS = {"Gaussian": None, "t(5)": 5, "t(3)": 3}
# The share of each representation's own variance that the other has too.
SHARED = {"none": 0.0, "low": 0.2, "high": 0.9}
SETTINGS = [
    *(
        (n, NARROW, tails, shared)
        for n in (100, 300, 1000)
        for tails in ("Gaussian", "t(5)")
        for shared in ("low", "high")
    ),
    (100, NARROW, "Gaussian", "none"),
    *((100, NARROW, "t(3)", shared) for shared in ("low", "high")),
    *((100, WIDE, "Gaussian", shared) for shared in ("low", "high")),
]
TESTED_ROWS = 40
GROUPS = {
    "10 of 10": [10] * 10,
    "15 of 4 to 12": [4, 6, 8, 10, 12] * 3,
    "40 of 2 to 8": [2, 4, 6, 8] * 10,
}


def draw(rng, n, p, tails="Gaussian", shared="none"):
    """x and y, which are half of the inputs plus a common part and their own, and the inputs."""
    freedom, share = TAILS[tails], SHARED[shared]
    parts = rng.standard_t(freedom, (4, n, p)) if freedom else rng.standard_normal((4, n, p))
    inputs, common, *own = parts.astype(np.float32)
    return *(inputs / 2 + share**0.5 * common + (1 - share) ** 0.5 * part for part in own), inputs


def keys(rng, count):
    return jax.random.split(jax.random.key(rng.integers(2**31)), count)


def percent(hits):
    share = np.mean(hits)
    return f"{100 * share:.1f} ± {100 * np.sqrt(share * (1 - share) / len(hits)):.1f}"


def coverage(rng, measure, setting, trials, resamples):
    # Ranking half a million distances is slow.
    trials //= 4 if isinstance(measure, jdsim.RSA | jdsim.DRSA) and setting[0] >= 1000 else 1
    results = [
        jdsim.interval(*draw(rng, *setting), measure=measure, key=key, resamples=resamples)
        for key in keys(rng, trials)
    ]
    return "{} ({:.2f})".format(*share_covering(results))


def share_covering(results):
    value, low, high = np.transpose([(r.value, r.low, r.high) for r in results])
    # The target is the mean score at this n, which each trial takes from all the others.
    target = (value.sum() - value) / (len(results) - 1)
    return percent((low <= target) & (target <= high)), value.mean()


def by_influence(rng, trials):
    print_row("n", "features", "data", "shared", "CKA", "dCKA")
    for setting in SETTINGS:
        cells = (
            share_covering(
                [
                    jdsim.interval(*draw(rng, *setting), measure=MEASURES[name], method="influence")
                    for _ in range(trials)
                ]
            )[0]
            for name in ("CKA", "dCKA")
        )
        print_row(*setting, *cells)


def draw_tokens(rng, labels, shared):
    """The same, with rows that correlate by 0.5 within a group."""
    groups, own = (
        draw(rng, labels.max() + 1, NARROW, shared=shared),
        draw(rng, len(labels), NARROW, shared=shared),
    )
    return [group[labels] + rows for group, rows in zip(groups, own, strict=True)]


def with_groups(rng, trials, tests, resamples):
    print_row(
        "groups",
        "measure",
        "false positives",
        "without groups",
        "halves",
        "influence",
        "without groups",
    )
    for title, sizes in GROUPS.items():
        labels = np.repeat(np.arange(len(sizes)), sizes)
        for name in ("CKA", "dCKA"):
            options = {"measure": MEASURES[name]}

            def rejects(key, groups, labels=labels, options=options):
                (x, _, inputs), (y, *_) = (draw_tokens(rng, labels, "none") for _ in "xy")
                test = jdsim.permutation_test(
                    x, y, inputs, key=key, resamples=39, groups=groups, **options
                )
                return test.pvalue <= 0.05

            cells = [
                percent([rejects(key, groups) for key in keys(rng, count)])
                for groups, count in ((labels, tests), (None, 100))
            ]
            for method, groups in (("halves", labels), ("influence", labels), ("halves", None)):
                settings = options | {"method": method, "groups": groups, "resamples": resamples}
                results = [
                    jdsim.interval(*draw_tokens(rng, labels, "low"), key=key, **settings)
                    for key in keys(rng, trials)
                ]
                cells.append(share_covering(results)[0])
            print_row(title, name, *cells)


def false_positives(rng, measure, p, trials):
    def rejects(key):
        x, _, inputs = draw(rng, TESTED_ROWS, p)
        y = draw(rng, TESTED_ROWS, p)[0]
        # With 39 orders, 0.05 is one of the possible p-values.
        result = jdsim.permutation_test(x, y, inputs, measure=measure, key=key, resamples=39)
        return result.pvalue <= 0.05

    return percent([rejects(key) for key in keys(rng, trials)])


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*names):
    print()
    print_row(*names, *MEASURES)
    print_row(*["---"] * (len(names) + len(MEASURES)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=400, help="data sets for each coverage")
    parser.add_argument("--tests", type=int, default=1000, help="data sets for each error rate")
    parser.add_argument("--resamples", type=int, default=20, help="halves for each interval")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("table", nargs="?", choices=["halves", "influence", "groups"])
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    if options.table == "influence":
        return by_influence(rng, options.trials)
    if options.table == "groups":
        return with_groups(rng, options.trials, options.tests, options.resamples)
    print_header("n", "features", "data", "shared")
    for setting in SETTINGS:
        sizes = options.trials, options.resamples
        print_row(*setting, *(coverage(rng, m, setting, *sizes) for m in MEASURES.values()))
    print_header("features")
    for p in (NARROW, WIDE):
        print_row(p, *(false_positives(rng, m, p, options.tests) for m in MEASURES.values()))


if __name__ == "__main__":
    main()

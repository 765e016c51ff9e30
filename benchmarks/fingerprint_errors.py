"""How far fingerprints are from exact scores, over seeds: `fingerprint_errors.py [IMAGES]`.

Real layers meet each other and hard ones, on a prime number of rows. See calibration.md.
"""

import sys

import activations
import numpy as np

import jdsim

ROWS, PRECISION = 1999, 0.02
MEASURES = {jdsim.CKA(): 20, jdsim.DCKA(): 8, jdsim.DCKA(debiased=True): 8, jdsim.DRSA(): 8}


def layers(images):
    """All are 256 wide, so that each seed compiles once."""
    pooled, _, pixels = activations.load(images, 3000, activations.BLOCKS, 3072)
    flat = activations.load(images, 3000, activations.FLATTENED, 3072)[0]
    real = [x[:ROWS] for x in (*pooled[1::2], flat[1][:, ::16], flat[3][:, ::8])]
    real = [np.pad(x[:, :256], ((0, 0), (0, max(0, 256 - x.shape[1])))) for x in real]
    pixels, x, rows = pixels[:ROWS], real[2], np.arange(ROWS)[:, None]
    centered = pixels - pixels.mean(0)
    strengths, directions = np.linalg.eigh(centered @ centered.T)
    weak = (directions * np.sqrt(np.abs(strengths)))[:, -296:-40]
    mixing = np.random.default_rng(0).standard_normal((3072, 256), np.float32)
    hard = [
        x * np.where(rows < 5, 1000, 1),  # a few huge rows
        x * np.where(rows % 125 == 0, 1000, 1),  # huge rows in a period
        x[rows[:, 0] % 16],  # rows in a period
        x * (np.arange(256) == 0),  # one feature
        np.maximum(centered @ mixing, 0),  # the pixels nearly explain it
        weak,  # made of the directions that a fingerprint drops
        directions[:, -256:],  # whitened pixels
    ]
    return [np.float32(x) for x in real + hard], len(real), pixels


def errors(xs, inputs, measure, seed, exact):
    def vector(x):
        try:
            return jdsim.fingerprint(x, inputs, measure=measure, precision=PRECISION, seed=seed)
        except ValueError:  # No fingerprint can hold it, so a sweep would be exact.
            return np.nan * vector(xs[0])

    vectors = np.array([vector(x) for x in xs])
    return (vectors @ vectors.T - exact) / PRECISION


def main(images="cifar10"):
    xs, real, pixels = layers(images)
    print("| measure | seeds | real: rms | largest | hard: rms | largest | refused |")
    print("|" + " --- |" * 7)
    above = np.triu(np.ones((len(xs),) * 2, bool), 1)
    is_real = np.arange(len(xs)) < real
    for measure, seeds in MEASURES.items():
        exact = np.asarray(jdsim.pairwise(xs, inputs=pixels, measure=measure))
        found = np.array([errors(xs, pixels, measure, seed, exact) for seed in range(seeds)])
        cells = [measure, seeds]
        for part in (found[:, above & is_real], found[:, above & ~is_real]):
            cells += [f"{np.sqrt(np.nanmean(part**2)):.2f}", f"{np.nanmax(abs(part)):.2f}"]
        print("|", *(f"{cell} |" for cell in cells), np.isnan(found[0, 0]).sum(), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Wrote the folder `format-1-fourth-release` with jdsim 0.2.0.

It is kept to show what that holds. Never run it again: it must stay as users have it.
"""

import json
import shutil

import jax
from write_third import HERE, NETS, TALL, X, Y, Z

import jdsim

if __name__ == "__main__":
    folder = HERE / "format-1-fourth-release"
    debiased = jdsim.CKA(debiased=True)
    for measure in (
        jdsim.DCKA(debiased=True),
        jdsim.DRSA(),
        jdsim.Deconfounded(debiased, directions=1),
    ):
        jdsim.sweep({"x": X}, {"y": Y}, inputs=Z, measure=measure, store=folder / "sweeps")
    halves = {"resamples": 10, "key": jax.random.key(0)}
    jdsim.sweep({"x": X}, {"y": Y}, measure=debiased, store=folder / "sweeps", **halves)
    tall = [{name: layer} for name, layer in zip("xy", TALL, strict=True)]
    jdsim.sweep(*tall, measure=jdsim.CKA(), precision=0.05, store=folder / "coarse")
    shutil.rmtree(folder / "coarse" / "prepared-1")
    result = jdsim.compare(*NETS, Z, networks=3, store=folder / "compare")
    returned = {name: result[name].values.tolist() for name in ("CKA", "DCKA")}
    (folder / "compare-returned.json").write_text(json.dumps(returned))
    for cache in ("prepared-1", "chance/prepared-1"):
        shutil.rmtree(folder / "compare" / cache)
    jdsim.capture(NETS[0], Z, layers=["b10", "b2"], out=HERE / "layers-fourth")

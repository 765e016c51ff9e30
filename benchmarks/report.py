"""The benchmark's two tables: every timing, and every target."""

import numpy as np
from timing import Timing, isolated, time_peer

# simtorch and pytorch-cka sum n² float32 terms, which costs them the fourth digit.
AGREEMENT = {"NumPy": 1e-5, "SciPy": 1e-4, "PyTorch": 1e-3, "simtorch": 1e-3, "pytorch-cka": 1e-3}


def cache(load):
    load()


class Report:
    """Prints each timing as it is taken, and keeps the verdicts for the end."""

    def __init__(self, images):
        self.images = images
        self.verdicts = []
        self.disagreements = []
        print("| work | by | seconds (range, calls) | compile s | peak MiB | program MiB |")
        print("| --- | --- | --- | --- | --- | --- |")

    def time(self, work, by, timer, function, load) -> Timing:
        isolated(cache, load)
        return self.show(work, by, isolated(timer, function, load))

    def show(self, work, by, t: Timing) -> Timing:
        spread = f"{min(t.times):.3g} to {max(t.times):.3g}, {len(t.times)}"
        compiled = f"{t.compile_seconds:.1f}" if t.compile_seconds else ""
        program = f"{t.program_bytes >> 20:,}" if t.program_bytes else ""
        cells = [
            work,
            by,
            f"{t.seconds:.3g} ({spread})",
            compiled,
            f"{t.peak_bytes >> 20:,}",
            program,
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
        return t

    def judge(self, work, figure, unit, *, at_least=None, at_most=None, note=""):
        met = figure >= at_least if at_most is None else figure <= at_most
        target = f"at least {at_least}" if at_most is None else f"at most {at_most}"
        cells = [work, f"{figure:.3g}{unit}", target, "met" if met else "**missed**", note]
        self.verdicts.append(f"| {' | '.join(cells)} |")

    def check(self, work, scores, exact, bound):
        if not (gap := np.abs(np.asarray(scores) - np.asarray(exact)).max()) <= bound:
            self.disagreements.append(f"{work}: off by {gap:.1e}, over the bound of {bound}")
        return gap

    def race(self, work, own: Timing, peer, function, load, target, share=1):
        """`share` is the part of the work that the peer is timed on."""
        by = peer if share == 1 else f"{peer}, 1 pair of {1 / share:.0f}"
        theirs = self.time(work, by, time_peer, function, load)
        gap = np.abs(own.score - theirs.score).max()
        if not gap <= AGREEMENT[peer]:
            self.disagreements.append(f"{work}: {peer} differs by {gap:.1e}")
        speedup = theirs.seconds / share / own.seconds
        self.judge(work, speedup, f"× {peer}", at_least=target, note=f"{gap:.0e}")

    def finish(self):
        print(
            "\n| work | measured | target | | scores differ by |\n| --- | --- | --- | --- | --- |"
        )
        print("\n".join(self.verdicts))
        if self.disagreements:
            raise SystemExit("\n".join(self.disagreements))

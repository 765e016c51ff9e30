"""Time jdsim beside its peers, and print a Markdown report. See README.md."""

import argparse
import importlib.metadata
import os
import platform

import batched_cases
import compare_cases
import measure_cases
import pair_cases
import precision_cases
import process_cases
import stats_cases
import sweep_cases
import table_cases
import training_cases
from report import Report
from timing import isolated

CASES = (
    process_cases.CASES
    | pair_cases.CASES
    | batched_cases.CASES
    | measure_cases.CASES
    | sweep_cases.CASES
    | table_cases.CASES
    | precision_cases.CASES
    | stats_cases.CASES
    | training_cases.CASES
    | compare_cases.CASES
)


def describe_machine():
    import jax
    import scipy.linalg  # noqa: F401  (loads the BLAS that JAX's LAPACK calls use too)
    import threadpoolctl

    blas = {
        f"{pool['internal_api']} {pool.get('architecture')}, {pool['num_threads']} threads"
        for pool in threadpoolctl.threadpool_info()
        if pool["user_api"] == "blas"
    }
    packages = ("jax", "numpy", "scipy", "torch", "simtorch", "pytorch-cka")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return jax.default_backend(), (
        f"Device: {jax.devices()[0].device_kind}. Host: {platform.machine()}, "
        f"{os.cpu_count()} cores. BLAS: {'; '.join(sorted(blas))}.\n"
        f"Python {platform.python_version()}, {versions}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument(
        "--images",
        default="cifar10",
        help="'cifar10' (downloaded), a folder with a copy of it, or 'photos' (no download)",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no case named {', '.join(unknown)}")
    # These slow NumPy down. Each contestant's process starts after they are gone.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)

    backend, description = isolated(describe_machine)
    print(description, end="\n\n")
    report = Report(arguments.images)
    for name in arguments.cases or [c for c in CASES if c != "accelerator" or backend != "cpu"]:
        CASES[name](report)
    report.finish()


if __name__ == "__main__":
    main()

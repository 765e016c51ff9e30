"""Run notebooks, by default all. Their outputs are saved, except at the `smoke` scale."""

import os
import sys
import time
from pathlib import Path

import nbclient
import nbformat

HERE = Path(__file__).parent
if os.environ.get("JDSIM_DATA"):
    # The notebooks run in their own folder.
    os.environ["JDSIM_DATA"] = str(Path(os.environ["JDSIM_DATA"]).resolve(strict=True))

for path in map(Path, sys.argv[1:] or sorted(HERE.glob("*.ipynb"))):
    notebook, start = nbformat.read(path, as_version=4), time.monotonic()
    nbclient.execute(notebook, cwd=HERE, record_timing=False)
    for cell in notebook.cells:
        # Warnings name files on this machine, so they go to the terminal and not into the notebook.
        for output in [o for o in cell.get("outputs", []) if o.get("name") == "stderr"]:
            print(output.text, end="", file=sys.stderr)
            cell.outputs.remove(output)
    if os.environ.get("JDSIM_SCALE") != "smoke":
        nbformat.write(notebook, path)
    print(f"{path.name}: {time.monotonic() - start:.0f} s", flush=True)

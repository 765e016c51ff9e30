"""The `jdsim` command."""

from pathlib import Path
from typing import Annotated, NoReturn

import typer

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """How alike are two neural networks, beyond what their inputs explain?"""


@app.command()
def demo(
    plot: Annotated[Path, typer.Option(help="Where to save the heatmap.")] = Path("jdsim-demo.png"),
    seed: Annotated[
        int, typer.Option(min=0, max=2**31, help="Seeds the split and the weights.")
    ] = 0,
) -> None:
    """Train small networks on handwritten digits, and compare them with random ones."""
    try:
        from jdsim.demo import run
    except ModuleNotFoundError as error:
        _fail(f"the demo needs {error.name}. Install jdsim with its extra: pip install '.[demo]'")
    try:
        run(plot, seed)
    except (OSError, ValueError) as error:
        _fail(str(error))


def _fail(message: str) -> NoReturn:
    typer.echo(f"jdsim: {message}", err=True)
    raise typer.Exit(1)

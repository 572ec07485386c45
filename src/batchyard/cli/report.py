"""`batchyard report`: one HTML file about a batch's last run."""

import sys

import click

from batchyard.api.running import without_collection
from batchyard.core.text import printable
from batchyard.ui.report import page

from .batches import batch_option, find_batches
from .output import save


@click.command()
@click.option("-o", "--output", metavar="FILE", required=True, help="Where to write; - prints it.")
@batch_option
def report(output: str, batch: str | None) -> None:
    """Write an HTML page about the last run: graph, timeline, failures and resources.

    It needs no network. Without --batch, it is about the batch that ran last.
    """
    layout, run = find_batches(batch)[-1]
    with without_collection():
        html = page(layout).encode()
    save(html, output, "the report")
    if output != "-":
        print(printable(f'{run.batch}: wrote "{output}"'), file=sys.stderr)

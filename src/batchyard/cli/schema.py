"""`batchyard schema`: the JSON Schema of batch files."""

import json

import click


@click.command()
def schema() -> None:
    """Print the JSON Schema of batch files, for an editor."""
    from batchyard.readers import batch_file

    print(json.dumps(batch_file.schema(), indent=2))

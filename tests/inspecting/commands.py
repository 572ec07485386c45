"""Calls the command in this process, which is quicker where no signal or terminal is involved."""

from click.testing import CliRunner

from batchyard.cli import main


def printed(*arguments, status=0):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout

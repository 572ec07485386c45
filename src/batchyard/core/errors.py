"""The errors that reach users. Each carries a finished message and the command's exit status."""

from collections.abc import Iterable

_MOST_FAULTS_SHOWN = 40


class BatchyardError(Exception):
    """The base of every error that batchyard raises on purpose.

    >>> issubclass(InvalidInput, BatchyardError)
    True
    """

    exit_status = 1


class InvalidInput(BatchyardError, ValueError):
    """A batch, a file or a setting was refused. `faults` has one message for each fault.

    >>> InvalidInput('job "a": cpu must be above 0').faults
    ('job "a": cpu must be above 0',)
    """

    exit_status = 2

    def __init__(self, *faults: str) -> None:
        super().__init__(*faults)
        self.faults = faults

    def __str__(self) -> str:
        if len(self.faults) == 1:
            return self.faults[0]
        lines = [f"{len(self.faults):,} faults:"]
        lines += [f"  {fault}" for fault in self.faults[:_MOST_FAULTS_SHOWN]]
        if len(self.faults) > _MOST_FAULTS_SHOWN:
            lines.append(f"  and {len(self.faults) - _MOST_FAULTS_SHOWN:,} more")
        return "\n".join(lines)


def nearest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown `word`: a suggestion, or nothing.

    >>> nearest("memroy", ["cpu", "memory"])
    '; did you mean "memory"?'
    """
    from .spelling import meant_word

    return _did_you_mean(meant_word(word, known))


def nearest_file(name: str, known: Iterable[str]) -> str:
    """Like `nearest`, for the name of a file that is not among the `known` ones of its folder."""
    from .spelling import meant_file

    return _did_you_mean(meant_file(name, known))


def _did_you_mean(meant: str | None) -> str:
    return f'; did you mean "{meant}"?' if meant else ""


class BatchBusy(BatchyardError):
    """Another driver is running this batch. The message names its host and process id.

    >>> BatchBusy("the batch is being run by process 4242 on login1").exit_status
    1
    """


class Interrupted(KeyboardInterrupt):
    """The run was cancelled, by Ctrl-C, SIGTERM or `batchyard cancel`, and its jobs are gone."""

    exit_status = 130


def explained(error: OSError) -> str:
    """An operating system's error in plain words, with the path if it has one."""
    cause = error.strerror or str(error)
    cause = cause[:1].lower() + cause[1:]
    return f'"{error.filename2 or error.filename}": {cause}' if error.filename else cause


def last_words(error: BaseException) -> str:
    """What to print for an error that ends the program: nothing, if the run has said it already."""
    from .text import printable

    return "" if getattr(error, "_was_shown", False) else f"batchyard: {printable(str(error))}\n"

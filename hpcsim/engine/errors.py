"""Errors that are reported as one message, without a traceback."""

import errno


class UserError(Exception):
    """A mistake that the user can mend. The message gives the value, the cause and the fix."""


class MissingInputError(UserError):
    """Outside files are not there at all. Finished work can do without them."""


class RetrainError(UserError):
    """The data need a new run, with any `change` as `--set` takes it. Whoever knows the job adds the command."""

    def __init__(self, message: str, change: str = "") -> None:
        super().__init__(message)
        self.change = change


class DiffersError(UserError):
    """Work comes out different from what a run stored, so the two must not be mixed."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} Use the software that the run's provenance.json lists, restore the run from a copy, "
            "or run its job.toml with another --out."
        )


def explain(error: BaseException) -> str | None:
    """The message for an error that is no fault of the program, or None for one that is."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "The disk is full. Free some space and repeat the command: finished work is kept."
    if isinstance(error, OSError) and error.errno == errno.EFBIG:
        return "A file is larger than this process may write. Raise ulimit -f, and repeat the command."
    if isinstance(error, MemoryError):
        return "The memory ran out. hpcsim plan tells what a job needs."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return None

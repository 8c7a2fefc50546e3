"""Errors that a user is meant to read: one or two lines with the cause and the fix."""


class SluiceError(Exception):
    """A failure with a known cause. The command line prints it without a traceback."""

    exit_code = 1


class InputError(SluiceError):
    """Bad input or usage: trying again unchanged cannot help."""

    exit_code = 2

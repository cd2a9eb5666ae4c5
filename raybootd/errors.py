"""Errors that reach a user as one line, and the exit codes that go with them."""

USAGE = 2
UNAVAILABLE = 69
# The job is to go on in another allocation.
UNFINISHED = 75


class RaybootdError(Exception):
    """The cluster could not form, was lost, or does not answer."""

    code = UNAVAILABLE


class UsageError(RaybootdError):
    """Bad flags or config: nothing was started."""

    code = USAGE

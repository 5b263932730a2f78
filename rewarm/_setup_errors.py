"""Errors raised before any RPC. They are outside `errors` so that --help need not load gRPC."""


class SetupError(Exception):
    """A setting, a file or the host is wrong. The message says what to do about it."""


class UsageError(SetupError):
    """The command line is wrong."""

"""The errors that the `t2spo` command reports as a message, without a traceback."""


class T2spoError(Exception):
    """A fault that the user can correct. The message names the cause and the fix."""


class ConfigError(T2spoError, ValueError):
    """A setting is unknown, has a bad value, or cannot be met."""


class DataError(T2spoError):
    """Environment data or a stored file is missing or damaged."""


class ModelError(T2spoError):
    """A model or checkpoint cannot be fetched, verified or used."""


class StorageError(T2spoError):
    """The run folder cannot be read or written."""


class TransientError(Exception):
    """For an environment or an agent to raise when a fault is not the policy's doing. The episode is played again."""


class UserCodeError(ConfigError):
    """A user's environment or prompter raised. The message has the traceback."""

"""Errors that the user can fix. The command line prints them without a traceback."""


class UserError(ValueError):
    """An invalid file, option or input. The message names its location and, where possible, the fix."""


class ConfigError(UserError):
    """One or more errors in a config. Each of `messages` starts with its file and line."""

    def __init__(self, *messages: str) -> None:
        super().__init__("\n".join(messages))
        self.messages = list(messages)

"""The errors that a user can mend. The command line prints them without a traceback."""


class UserError(ValueError):
    """Says what is wrong, where, and what to do about it."""


class RowError(UserError):
    """One row cannot be used. Whoever knows the row's file and line puts them before the message."""

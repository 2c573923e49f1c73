"""The one exception that users are meant to see."""


class ShearError(ValueError):
    """A problem that the user can fix. The message is one line and names the cause."""

"""What can be raised."""


class Error(Exception):
    """A call failed. A change has not taken effect, unless `is_outcome_unknown`."""

    def __init__(self, code: str, message: str, help: str | None = None) -> None:
        super().__init__(code, message, help)
        self.code = code
        """The HTTP API's error code, such as "not_found"."""
        self.message = message
        self.help = help
        """What to do next, if the controller says."""

    def __str__(self) -> str:
        return f"{self.message} ({self.help})" if self.help else self.message

    @property
    def is_outcome_unknown(self) -> bool:
        """The change may have taken effect, or still may."""
        return self.code == "unknown"

    @property
    def is_transient(self) -> bool:
        """The same call may succeed later."""
        return self.code in ("unavailable", "overloaded", "unknown")


class NotServing(Exception):
    """This worker may not serve the shard now. Look it up again, and retry there."""

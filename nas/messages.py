"""Typed warnings. Names from the user's data are kept apart from the text that reports and exports show."""

from dataclasses import dataclass, field, replace

from pydantic import BaseModel, ConfigDict, computed_field

# The code of a warning that an earlier release stored as plain text. If that text names anything, all of it is private.
LEGACY_CODE = "legacy"


@dataclass(frozen=True)
class Message:
    """A warning or a remark on a result. Programs branch on `code` and `subject`, never on the text.

    Attributes:
        code: The kind of message, in snake case, such as `unread_columns`.
        text: Complete sentences that name no patient, study, file, directory or column. It may be shared.
        private_details: Those names, or an exception's text. Shareable output never reads this field.
        subject: The task or the network id that the message concerns, if any.
    """

    code: str
    text: str
    private_details: str = field(default="", repr=False)
    subject: str = ""

    def __str__(self) -> str:
        return self.text

    def format_with_details(self) -> str:
        """Return `text` followed by `private_details`, for the terminal and other output that stays with the data.

        For `LEGACY_CODE`, non-empty `private_details` hold the complete message, and are returned alone.
        """
        if self.code == LEGACY_CODE:
            return self.private_details or self.text
        return f"{self.text.removesuffix('.')}: {self.private_details}" if self.private_details else self.text

    def drop_details(self) -> Message:
        """Return a copy without `private_details`, for a record that is written to a shareable file."""
        return replace(self, private_details="")

    def add_prefix(self, prefix: str) -> Message:
        """Return a copy whose text starts with `prefix`, which must not hold a name from the user's data."""
        return replace(self, text=prefix + self.text)


class WarningRecord(BaseModel):
    """A stored record with warnings. Its JSON has them typed under `warnings`, and as plain text under `notes`."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    warnings: tuple[Message, ...] = ()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def notes(self) -> tuple[str, ...]:
        """The warnings as text, with their private details."""
        return tuple(warning.format_with_details() for warning in self.warnings)

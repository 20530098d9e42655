"""The errors that the product raises on purpose."""

from rllib_masked_trading.credentials import without_credentials


class UserError(ValueError):
    """A mistake that the user can correct. The message names the cause and the fix."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*map(without_credentials, arguments))


class UnreadableError(UserError):
    """A file that could not be opened or read. That says nothing of what is in it."""


class NoRoomError(OSError):
    """A disk or a quota is full."""

    def __str__(self) -> str:
        return str(self.strerror)


class MaskError(UserError):
    """A mask that cannot be honoured."""


class IllegalActionError(ValueError):
    """An env was stepped with an action that its mask forbids."""


class NonFiniteError(ArithmeticError):
    """A loss or a weight stopped being finite. The network is back at its last good weights."""

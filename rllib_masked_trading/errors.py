"""The errors that the product raises on purpose."""


class UserError(ValueError):
    """A mistake that the user can mend. The message names the cause and the fix."""


class MaskError(UserError):
    """A mask that cannot be honoured."""


class IllegalActionError(ValueError):
    """An env was stepped with an action that its mask forbids."""


class NonFiniteError(ArithmeticError):
    """A loss or a weight stopped being finite. The network is back at its last good weights."""

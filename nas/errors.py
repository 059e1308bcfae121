"""The exceptions that report invalid input."""


class UserError(Exception):
    """Invalid input. The message names the file, the key or row, and the fix; the command exits 2."""


class ImageError(Exception):
    """An image cannot be read or used. The message gives the cause in a few words."""

"""The errors that users are meant to see. Any other exception is a bug in this project."""


class BridgeError(Exception):
    """A fault in what the user gave us. The message names the cause and the remedy."""


class UnsupportedModelError(BridgeError, ValueError):
    """The model cannot be read, or cannot be compiled with the right answers."""


class TargetError(BridgeError, ValueError):
    """The target is malformed, or this machine cannot build for it or run it."""


class InputError(BridgeError, ValueError):
    """An argument or an input has the wrong name, shape, type or value."""


class ArtifactError(BridgeError, ValueError):
    """An artifact or a file of tuning records cannot be read or written."""

"""The failure that the command line reports without a traceback."""


class DeployError(Exception):
    """The cluster cannot start or go on. The message is for the operator."""

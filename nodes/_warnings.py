"""What a node tells its user beside its result."""

import logging

_logger = logging.getLogger("halo")


class Warnings(list[str]):
    """Called with a message, it logs it and keeps it for the editor, once."""

    def __call__(self, message: str) -> None:
        if message not in self:
            self.append(message)
            _logger.warning("Halo: %s", message)

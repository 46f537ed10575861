"""What a node tells its user beside its result."""

import logging

from ..patches.records import in_words, publish_output

_logger = logging.getLogger("halo")


class Warnings(list[str]):
    """Called with a message, it logs it and keeps it for the editor, once."""

    def __call__(self, message: str) -> None:
        message = in_words(message)
        if message not in self:
            self.append(message)
            publish_output({"warnings": [message]})  # the node may yet fail
            _logger.warning("Halo: %s", message)

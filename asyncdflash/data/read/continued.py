"""This module restores the history of a Responses API request that has `previous_response_id`."""

from collections import OrderedDict

from asyncdflash.data.read.conversation import Conversation, Message
from asyncdflash.data.read.reading import Reading

_REMEMBERED = 4096  # responses


class Responses:
    """This remembers the chats behind a log's latest responses, as the server did."""

    def __init__(self) -> None:
        self._chats: OrderedDict[str, list[Message]] = OrderedDict()

    def recall(self, reading: Reading) -> bool:
        """Give a request the turns that it goes on from. Return False if they are not known."""
        if not reading.fields.get("previous_response_id"):
            return True
        reading.history = self._chats.get(str(reading.take("previous_response_id")), [])
        return bool(reading.history)

    def remember(self, reading: Reading, conversation: Conversation) -> None:
        """Keep the chat, less its instructions, which the API does not carry over."""
        if reading.response_id:
            instructed = "instructions" in reading.spellings
            self._chats[reading.response_id] = conversation.messages[instructed:]
            if len(self._chats) > _REMEMBERED:
                self._chats.popitem(last=False)

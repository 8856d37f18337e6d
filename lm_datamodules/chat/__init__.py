"""Conversations to ids, with the loss on what the assistant has to produce."""

from .encoder import ChatEncoder
from .layouts import Conversation, parse_conversation
from .template import ChatTemplate

__all__ = ["ChatEncoder", "ChatTemplate", "Conversation", "parse_conversation"]

"""Conversations to ids, with the loss on what the assistant has to produce."""

from .encoder import ChatEncoder
from .layouts import Conversation, is_conversation, parse_conversation
from .template import ChatTemplate

__all__ = ["ChatEncoder", "ChatTemplate", "Conversation", "is_conversation", "parse_conversation"]

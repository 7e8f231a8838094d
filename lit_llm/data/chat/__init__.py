"""Chat templates: choosing one, rendering with it, and finding the answers in what it writes."""

from lit_llm.data.chat.template import ChatTemplate

__all__ = ["ChatTemplate"]

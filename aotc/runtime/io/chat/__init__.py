"""Chats: messages go to a prompt, and an answer is split into reasoning, text and calls of tools."""

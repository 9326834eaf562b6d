"""The structure of a chat's answer: its thought, its text and its tool calls."""

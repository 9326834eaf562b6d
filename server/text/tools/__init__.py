"""Tool calls: into the chat template, and out of the answer."""

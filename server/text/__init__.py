"""Tokenizers, chat templates, stop strings, tool formats and constraints. It knows no call and no engine."""

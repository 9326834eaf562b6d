"""Specs, families, blocks and forward passes. It reads no file."""

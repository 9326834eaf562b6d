"""The scheduler thread and everything that it owns."""

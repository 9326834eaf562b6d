"""A process's life: start, load, drain, stop, and the watchdog."""

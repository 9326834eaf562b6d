"""The load generator behind `slotline bench`."""

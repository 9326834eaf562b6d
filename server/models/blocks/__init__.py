"""The residual blocks that layers are made of: one mechanism to a file."""

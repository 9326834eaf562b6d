"""Constraints: compiled by llguidance into matchers that give the engine a mask for each token."""

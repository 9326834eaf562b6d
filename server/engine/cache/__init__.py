"""Who owns which memory: the pools, the prefix tree and its snapshots. It imports no torch."""

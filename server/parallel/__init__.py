"""The processes of a tensor-parallel server. Rank 0 leads: it has the sockets and the scheduler."""

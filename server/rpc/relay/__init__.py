"""gRPC runs in a child process, the relay, where its work takes no GIL from the scheduler thread.

The relay owns the socket and passes bytes both ways. It knows no message, caller or limit of ours.
"""

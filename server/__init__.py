"""The Slotline server. Private: its interface is the gRPC contract and the command line."""

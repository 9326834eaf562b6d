"""Everything between a transport and the engine. It runs on the event loop and knows no wire format."""

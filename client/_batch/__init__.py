"""`slotline batch`: runs a file in OpenAI's batch format against a server's HTTP port."""

"""The HTTP transport. It translates, calls the generation layer and maps errors. JSON stops here."""

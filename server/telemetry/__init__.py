"""Traces, metrics and logs. All three are made from records, which hold no prompt and no output."""

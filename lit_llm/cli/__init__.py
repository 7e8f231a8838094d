"""The `lit-llm` command. It reads arguments and prints; the work is done elsewhere."""

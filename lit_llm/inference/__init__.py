"""Loading an export, and generating text with it."""

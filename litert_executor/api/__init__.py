"""The public API: load, convert, Model and Conversation."""

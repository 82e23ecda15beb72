"""Conversations: a history of messages, and the cached rows that go with it."""

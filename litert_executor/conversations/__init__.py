"""Conversations: a history of messages, and the cache entries that go with it."""

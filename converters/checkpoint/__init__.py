"""Finds a checkpoint, checks it, and reads its weights tensor by tensor."""

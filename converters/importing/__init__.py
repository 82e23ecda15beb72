"""Imported drafters: from their checkpoints to signatures of fixed shape."""

"""Draft models: how each computes, in torch, and how its checkpoint is read. Running a bundle needs none of them."""

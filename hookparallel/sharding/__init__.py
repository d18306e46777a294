"""Sharded tensors: the model's code runs once and sees true shapes, while each card computes a part of each tensor."""

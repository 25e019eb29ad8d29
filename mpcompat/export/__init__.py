"""Writes converted models, which run on plain TensorFlow."""

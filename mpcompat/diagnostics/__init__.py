"""Explains what mixed precision does to a model: `check`, `compare` and their reports."""

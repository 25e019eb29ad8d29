"""The rewrite. After every pass, each of the user's tensors has its name, dtype and value."""

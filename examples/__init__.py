"""Models written as ordinary TF1 code, to run under mpcompat."""

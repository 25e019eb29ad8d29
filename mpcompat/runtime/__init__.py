"""Sessions that execute the rewrite, and the ways to evaluate averaged weights."""

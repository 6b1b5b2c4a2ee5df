"""One turn, written once for every way of calling it."""

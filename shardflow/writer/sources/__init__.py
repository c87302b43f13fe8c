"""The kinds of input that `write` reads."""

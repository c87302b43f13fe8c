"""Passes over a running program: the position, saving it, and where a pass ends on all ranks."""

"""Telling what a path holds from all of its files, and noticing when a reading of it is wrong."""

"""Threads and processes that do work for the loader and the writer, and are gone once closed."""

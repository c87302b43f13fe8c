"""Blends of named pipelines: drawn at random or exactly, and with a fixed count where their sources have one."""

"""Measures docs/speed.json, and writes docs/speed.md and the README's table and picture from it."""

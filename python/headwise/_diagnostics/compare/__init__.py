"""Runs a whole job with Headwise and without, and compares its time, its memory and its results."""

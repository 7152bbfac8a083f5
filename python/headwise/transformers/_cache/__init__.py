"""Caches that grow without being copied, quantized ones, and the pages of continuous batching.

Pickles name the classes here. Importing `generation` and `paged` installs their patches.
"""

from . import generation, paged
from .layers import Cache, GrowingLayer, GrowingSlidingLayer

__all__ = ["Cache", "GrowingLayer", "GrowingSlidingLayer", "generation", "paged"]

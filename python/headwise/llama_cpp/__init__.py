"""Headwise's attention inside llama-cpp-python."""

from ._switch import disable, enable

__all__ = ["disable", "enable"]

"""Checks the Python types of scalar arguments."""

import numbers
import operator
from typing import Any

import numpy as np


def as_integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    try:
        integer = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; expected an integer") from None
    if not -(2**63) <= integer < 2**63:
        raise ValueError(f"{name} is {integer}; expected an integer that fits in 64 bits")
    return integer


def bounded_integer(name: str, value: Any, low: int, high: int) -> int:
    number = as_integer(name, value)
    if not low <= number <= high:
        raise ValueError(f"{name} is {number}; expected {low} to {high}")
    return number


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; expected {' or '.join(map(repr, choices))}")


def as_number(name: str, value: Any) -> float:
    if isinstance(value, float):
        return value
    is_array_scalar = getattr(value, "ndim", None) == 0 and isinstance(value.item(), numbers.Real)
    is_real = isinstance(value, numbers.Real) or is_array_scalar or type(value).__name__ == "SymFloat"
    if isinstance(value, bool) or not is_real:
        raise TypeError(f"{name} is {value!r}; expected a number")
    if getattr(value, "requires_grad", False):
        raise ValueError(f"{name} requires a gradient, which it cannot get; expected a plain number")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large; expected a number that a float can hold") from None


def as_flag(name: str, value: Any) -> bool:
    is_boolean = isinstance(value, (bool, np.bool_)) or type(value).__name__ == "SymBool"
    if is_boolean or (isinstance(value, int) and value in (0, 1)):
        return bool(value)
    raise TypeError(f"{name} is {value!r}; expected True or False")


def signed_seed(seed: Any) -> int:
    """The seed's 64 bits as a signed integer."""
    if isinstance(seed, (int, np.integer)) and 2**63 <= seed < 2**64:
        return int(seed) - 2**64
    return as_integer("seed", seed)

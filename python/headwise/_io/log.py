"""Notes and warnings for the user. A command prints them, and a program finds them under the package's name."""

import logging

log = logging.getLogger("headwise")

"""A pytest plug-in that has the tests load the operator library that HEADWISE_SANITIZED_LIBRARY names."""

import os
from pathlib import Path

from headwise.onnxruntime import _library

_library._LIBRARY = Path(os.environ["HEADWISE_SANITIZED_LIBRARY"]).resolve(strict=True)

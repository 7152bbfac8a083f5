"""Whether the installed transformers can be served."""

import torch
import transformers

from .._engine.hosts import too_old_reason

#: Why not, or None. What older releases pass to attention has not been checked, so their models run as eager.
TOO_OLD = too_old_reason("transformers", transformers.__version__) or too_old_reason("torch", torch.__version__)

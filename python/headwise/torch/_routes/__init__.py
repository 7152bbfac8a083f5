"""The ways in which a call on tensors can run, one in each file. `_dispatch.py` chooses among them.

Each has an `attend(q, k, v, options, want_lse, rows)`. It returns the output, or the weights of `rows` if v is None,
and the log-sum-exp or None.
"""

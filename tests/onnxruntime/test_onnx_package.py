"""Every test case of the onnx package, but for the nine real models, which it would download. Their light versions
are here. `make test` has the cases of Attention."""

import warnings
from collections import Counter
from pathlib import Path

from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.loader import DATA_DIR
from onnx_cases import compare, node_case, stored_case


def test_each_case_gives_what_the_stock_session_gives(subtests):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    counts = Counter()
    for case in cases:
        with subtests.test(case.name):
            counts[compare(*node_case(case), case.data_sets[0][1])] += 1
    for path in sorted(Path(DATA_DIR).rglob("*.onnx")):
        with subtests.test(str(path.relative_to(DATA_DIR))):
            counts[compare(*stored_case(path))] += 1
    print(dict(counts))
    assert counts["rewritten"] > 50
    assert counts["left as it is"] > 1000

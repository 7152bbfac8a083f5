"""Attention spelled out in plain operators, in many ways, and what only looks like it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from onnx_support import LOWEST, Graph, assert_same, rewritten, shapes_in

QUERIES, KEYS, SIZE = 13, 19, 8


class Spelling:
    """Builds one attention, and makes each choice with `pick`."""

    def __init__(self, pick):
        self.pick, self.random = pick, np.random.default_rng(0)
        self.g = Graph(pick(18, 11, 14))
        self.is_dynamic = pick(True, False)
        self.is_small = True

    def input(self, name, array, *sizes):
        names = [
            size if isinstance(size, int) or self.is_dynamic else int(own)
            for size, own in zip(sizes, array.shape, strict=True)
        ]
        return self.g.input(name, array, names)

    def scaled(self, value):
        g = self.g
        ways = (
            lambda: value,
            lambda: g.Mul(value, 0.6),
            lambda: g.Mul(np.float32([-0.7]), value),
            lambda: g.Div(value, g.Sqrt(2.0)),
        )
        return self.pick(*ways)()

    def heads(self, name, length, heads):
        """As [batch, 4, length, size]."""
        g, label = self.g, "queries" if name == "q" else "keys"
        numbers = self.random.standard_normal((3, length, heads, SIZE))
        if self.pick(True, False):
            value = g.Transpose(self.input(name, numbers, "batch", label, heads, SIZE), perm=[0, 2, 1, 3])
        else:
            value = self.input(name, numbers.swapaxes(1, 2), "batch", heads, label, SIZE)
        if heads != 2:
            return value
        # On axis 1 the heads repeat as 0, 1, 0, 1, which is not how they are grouped.
        counts = [1] * 5
        counts[axis := self.pick(2, 2, 1)] = 2
        repeated = self.pick(g.Expand, g.Tile)(g.unsqueeze(value, axis), counts)
        batch, _, own, size = (g.Gather(g.Shape(value), [axis]) for axis in range(4))
        return g.Reshape(repeated, g.Concat(batch, [4], own, size, axis=0))

    def padding(self):
        kept = np.ones((3, KEYS), np.int64)
        kept[1, self.pick(slice(7, None), slice(None, 9), slice(None, None, 2))] = 0
        kept[2] = self.pick(1, 0)
        return self.g.Cast(self.g.unsqueeze(self.input("kept", kept, "batch", "keys"), 1, 2), to=TensorProto.BOOL)

    def positions(self):
        g, way = self.g, self.pick("range", "range", "given", "shuffled")
        if way == "range":
            return g.unsqueeze(g.Range(KEYS - QUERIES, KEYS, 1), 1), g.Range(0, KEYS, 1)
        queries = np.arange(QUERIES) + np.array([[0], [-4], [30]])
        keys = np.arange(KEYS) if way == "given" else self.random.permutation(KEYS)
        return g.unsqueeze(self.input("at", queries, "batch", "queries"), 1, 3), self.input("key_at", keys, "keys")

    def band(self):
        g, way = self.g, self.pick("compared", "distance", "between", "outside", "triangle", "constant", "any")
        if way == "triangle" and g.opset >= 14:
            ones = g.ConstantOfShape([QUERIES, KEYS], value=numpy_helper.from_array(np.ones(1, np.float32)))
            return g.Cast(g.Trilu(ones, self.pick(0, 3, -2), upper=self.pick(0, 1)), to=TensorProto.BOOL)
        if way in ("constant", "triangle"):
            table = np.tri(40, dtype=bool) & ~np.tri(40, k=self.pick(-5, -50), dtype=bool)
            return g.Slice(g.Slice(table[None, None], [KEYS - QUERIES], [KEYS], [2]), [0], [KEYS], [3])
        if way == "any":
            self.is_small = False
            return self.input("seen", self.random.random((3, 1, QUERIES, KEYS)) < 0.2, "batch", 1, "queries", "keys")
        query, key = self.positions()
        comparisons = (g.Less, g.Greater, *((g.LessOrEqual, g.GreaterOrEqual) if g.opset > 11 else ()))
        if way == "compared":
            sides = self.pick((query, key), (key, query), None) or (g.Sub(key, query), 2)
            return self.pick(*comparisons)(*sides)
        if way == "between":
            return g.And(g.Less(key, g.Add(query, 1)), g.Greater(key, g.Sub(query, 4)))
        return (g.Less if way == "distance" else g.Greater)(g.Abs(g.Sub(query, key)), 3)

    def hide(self, scores, seen, is_only):
        g, way = self.g, self.pick("chosen", "multiplied", "subtracted", "selected", "filled")
        if self.pick(False, True):
            seen = g.Expand(seen, [3, 1, QUERIES, KEYS])
        if way in ("selected", "filled"):
            filler = self.pick(LOWEST, -np.inf, *([-1e4] if is_only else []))
            return g.Where(seen, scores, filler) if way == "selected" else g.Where(g.Not(seen), filler, scores)
        if way == "chosen":
            return g.Add(
                *self.pick(list, reversed)([scores, g.Where(seen, 0.0, self.pick(LOWEST, -np.inf, -1e9, -100.0))])
            )
        hidden = g.Sub(1.0, g.Cast(seen, to=TensorProto.FLOAT))
        return g.Add(scores, g.Mul(hidden, LOWEST)) if way == "multiplied" else g.Sub(scores, g.Mul(hidden, 1e30))

    def scores(self, q, k):
        g, pick = self.g, self.pick
        q, k = self.scaled(q), self.scaled(k)
        products = [lambda: g.MatMul(q, self.scaled(g.Transpose(k, perm=[0, 1, 3, 2])))]
        products += [lambda: g.FusedMatMul(q, k, transB=1, alpha=0.8, domain="com.microsoft")]
        if g.opset > 11:
            products += [
                lambda: g.Einsum(k, q, equation="...kd, ...qd -> ...qk"),
                lambda: g.Einsum(g.Transpose(q, perm=[0, 2, 1, 3]), k, equation="bqhd,bhkd->bhqk"),
            ]
        scores = self.scaled(pick(*products)())
        if pick(False, True):
            scores = g.Mul(g.Tanh(g.Div(scores, 3.0)), pick(3.0, -2.0))
        masks = pick((), (self.padding,), (self.band,), (self.band, self.padding), (self.padding, self.band))
        has_bias = pick(False, False, True)
        if has_bias:
            self.is_small = False
            scores = g.Add(
                scores, self.input("bias", self.random.standard_normal((4, QUERIES, KEYS)), 4, "queries", "keys")
            )
        seen = [mask() for mask in masks]
        for one in [g.And(*seen)] if len(seen) == 2 and pick(True, False) else seen:
            scores = self.hide(scores, one, len(seen) == 1 and not has_bias)
        return scores

    def model(self):
        g, pick = self.g, self.pick
        key_heads = pick(4, 2, 1) if g.opset == 11 else pick(4, 2)
        q, k, v = self.heads("q", QUERIES, 4), self.heads("k", KEYS, key_heads), self.heads("v", KEYS, key_heads)
        weights = g.Softmax(self.scores(q, k), axis=pick(-1, 3))
        weights = pick(lambda: weights, lambda: g.Where(g.IsNaN(weights), 0.0, weights), lambda: g.Dropout(weights))()
        if g.opset > 11 and pick(False, True):
            output = g.Einsum(weights, v, equation=pick("bhqk,bhkd->bqhd", "bhqk,bhkd->dbhq"))
        else:
            output = g.MatMul(weights, v)
        return g.model(
            pick(lambda: output, lambda: g.Transpose(output, perm=[0, 2, 1, 3]), lambda: g.Transpose(output))()
        )


@pytest.mark.slow
@settings(max_examples=400)
@given(st.randoms(use_true_random=True))
def test_any_spelling_gives_the_graphs_own_result_with_no_tensor_of_queries_by_keys(random):
    spelling = Spelling(lambda *options: random.choice(options))
    model = spelling.model()
    fast, report = rewritten(model)
    assert (report.rewritten, report.left, report.others) == (1, {}, {})
    assert_same(model, fast, spelling.g.feeds, calls=1)
    if spelling.is_small:
        assert (QUERIES, KEYS) not in [shape[-2:] for shape in shapes_in(fast, spelling.g.feeds)]


def parts(g, to=None, size=8):
    random = np.random.default_rng(0)
    q, k, v = (g.input(name, random.standard_normal((2, 2, 8, size))) for name in "qkv")
    q, k, v = (x if to is None else g.Cast(x, to=to) for x in (q, k, v))
    return g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), v


SEEN, NUMBERS = np.tri(8, dtype=bool), np.arange(64, dtype=np.float32).reshape(8, 8) / 64
#: By a word of the reason, what follows the first product.
NEAR_MISSES = {
    "weights are used": lambda g, s, v: [g.MatMul(p := g.Softmax(s), v), p],
    "weights are used elsewhere": lambda g, s, v: [g.Add(g.MatMul(p := g.Softmax(s), v), p)],
    "scores are used": lambda g, s, v: [g.MatMul(g.Softmax(s), v), s],
    "scores are used elsewhere": lambda g, s, v: [g.MatMul(g.Softmax(g.Add(s, g.Relu(s))), v)],
    "along the keys": lambda g, s, v: [g.MatMul(g.Softmax(s, axis=2), v)],
    "through a Relu": lambda g, s, v: [g.MatMul(g.Softmax(g.Relu(s)), v)],
    "scores pass through a Mul": lambda g, s, v: [g.MatMul(g.Softmax(g.Mul(s, NUMBERS)), v)],
    "weights pass through a Mul": lambda g, s, v: [g.MatMul(g.Mul(g.Softmax(s), NUMBERS), v)],
    "through a Tanh": lambda g, s, v: [g.MatMul(g.Softmax(g.Tanh(g.Add(s, NUMBERS))), v)],
    "through a Max": lambda g, s, v: [g.MatMul(g.Softmax(g.Max(s, -1.0)), v)],
    "through a Cast": lambda g, s, v: [g.MatMul(g.Softmax(g.Cast(g.Cast(s, to=10), to=1)), v)],
    "does not hide": lambda g, s, v: [g.MatMul(g.Softmax(g.Where(SEEN, s, 0.0)), v)],
    "scaled after": lambda g, s, v: [g.MatMul(g.Softmax(g.Mul(g.Where(SEEN, s, LOWEST), 1e-37)), v)],
    "goes on after": lambda g, s, v: [g.MatMul(g.Softmax(g.Add(g.Where(SEEN, s, -1e4), NUMBERS)), v)],
    "second factor": lambda g, s, v: [g.MatMul(v, g.Softmax(s))],
    "used": lambda g, s, v: [g.MatMul(g.Where(g.IsNaN(p := g.Softmax(s)), 1.0, p), v)],
    "Einsum": lambda g, s, v: [g.Einsum(g.Softmax(s), v, equation="bhqk,bhqd->bhkd")],
    "with a vector": lambda g, s, v: [g.MatMul(g.Softmax(s), NUMBERS[0])],
    "fixed weights": lambda g, s, v: [g.MatMul(g.Softmax(g.MatMul(s, NUMBERS)), v)],
    "no product": lambda g, s, v: [g.MatMul(g.Softmax(v), s)],
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_a_near_miss_is_left_as_it_is(reason):
    g = Graph()
    model = g.model(*NEAR_MISSES[reason](g, *parts(g)))
    fast, report = rewritten(model)
    assert report.rewritten == 0
    assert reason in next(iter(report.left + report.others))
    assert [(node.op_type, node.input) for node in fast.graph.node] == [(node.op_type, node.input) for node in g.nodes]


@pytest.mark.parametrize(
    ("choices", "reason"), [({"to": TensorProto.DOUBLE}, "in double"), ({"size": 1025}, "over 1,024")]
)
def test_what_the_operator_cannot_take_is_left(choices, reason):
    g = Graph()
    scores, v = parts(g, **choices)
    _, report = rewritten(g.model(g.Cast(g.MatMul(g.Softmax(scores), v), to=1)))
    assert reason in next(iter(report.left))


@pytest.mark.parametrize(
    "shapes", [[(5, 4)] * 3, [(2, 3, 2, 5, 4), (2, 3, 1, 7, 4), (3, 1, 7, 6)], [(1, 4), (3, 7, 4), (2, 1, 7, 1)]]
)
def test_any_rank_broadcasts_as_in_matmul(shapes):
    g, random = Graph(), np.random.default_rng(0)
    q, k, v = (g.input(name, random.standard_normal(shape)) for name, shape in zip("qkv", shapes, strict=True))
    scores = g.Add(
        g.Einsum(q, k, equation="...qd,...kd->...qk")
        if len(shapes[0]) == len(shapes[1])
        else g.MatMul(q, g.Transpose(k, perm=[0, 2, 1])),
        np.float32(random.random((5, 1))),
    )
    model = g.model(g.MatMul(g.Softmax(g.Max(scores, LOWEST)), v))
    assert_same(model, rewritten(model)[0], g.feeds, calls=1)


@pytest.mark.parametrize(("size", "width"), [(1031, 8), (8, 2051), (1500, 1025), (0, 8)])
@pytest.mark.parametrize("is_masked", [False, True])
def test_a_head_size_that_only_the_run_tells_may_be_any(size, width, is_masked):
    g, random = Graph(), np.random.default_rng(0)
    q = g.input("q", random.standard_normal((2, 3, 7, size)) / 8, [2, 3, 7, "size"])
    k = g.input("k", random.standard_normal((2, 1, size, 8)) / 8, [2, 1, "size", 8])
    v = g.input("v", random.standard_normal((2, 1, 8, width)), [2, 1, 8, "width"])
    scores = g.MatMul(q, k)
    if is_masked:
        scores = g.Where(np.tri(7, 8, -1, bool), g.Add(g.Mul(g.Tanh(scores), 2.0), NUMBERS[:7]), LOWEST)
    model = g.model(g.MatMul(g.Softmax(scores), v))
    assert_same(model, rewritten(model)[0], g.feeds, calls=1)


@pytest.mark.parametrize("settings", [{"transA": 1}, {"transBatchA": 1, "transBatchB": 1, "transB": 1, "alpha": 0.3}])
def test_onnx_runtimes_fused_product_is_read_with_its_transposes(settings):
    g, random = Graph(), np.random.default_rng(0)
    q, k, v = (g.input(name, random.standard_normal((4, 4, 4, 4))) for name in "qkv")
    weights = g.Softmax(g.FusedMatMul(q, k, domain="com.microsoft", **settings))
    model = g.model(g.FusedMatMul(weights, v, transB=1, transBatchB=1, domain="com.microsoft"))
    assert_same(model, rewritten(model)[0], g.feeds, calls=1)


def test_a_guard_makes_zeros_of_a_nan_among_the_scores_and_not_of_one_in_the_values():
    g = Graph()
    scores, v = parts(g)
    model = g.model(g.MatMul(g.Where(g.IsNaN(weights := g.Softmax(scores)), 0.0, weights), v))
    g.feeds["q"][0, 0, 3, 1] = g.feeds["v"][1, 1, 2, 0] = np.nan
    assert_same(model, rewritten(model)[0], g.feeds, calls=1)


@pytest.mark.parametrize("choice", [True, False])
def test_it_looks_inside_if_and_loop(choice):
    g, branch, other, body = (Graph(prefix=prefix) for prefix in "tabc")
    outer, v = parts(g)
    mask = g.Where(SEEN, 0.0, LOWEST)

    def attend(own, q):
        return own.MatMul(own.Softmax(own.Add(own.MatMul(q, own.Transpose("k", perm=[0, 1, 3, 2])), mask)), v)

    body.input("turn", np.int64(0)), body.input("going", True), body.input("state", g.feeds["q"])
    going = helper.make_tensor_value_info(body.Identity("going"), TensorProto.BOOL, [])
    looped = branch.Loop(3, True, "q", body=body.body(going, attend(body, "state")))
    result = g.If(
        g.input("choice", choice), then_branch=branch.body(looped), else_branch=other.body(attend(other, outer))
    )
    model = g.model(result)
    fast, report = rewritten(model)
    assert report.rewritten == 2
    assert "Where" not in [node.op_type for node in fast.graph.node]
    assert_same(model, fast, g.feeds, calls=3 if choice else 1, tolerance=1e-4)


@pytest.mark.parametrize("opset", [18, 17])
def test_it_looks_inside_functions(opset):
    g, inner = Graph(), Graph(prefix="f")
    scores, v = parts(inner)
    output = inner.MatMul(inner.Softmax(scores), v)
    model = g.model(g.Block(*(g.input(name, feed) for name, feed in inner.feeds.items()), domain="local"))
    model.functions.append(
        helper.make_function("local", "Block", list("qkv"), [output], inner.nodes, [helper.make_opsetid("", opset)])
    )
    model.opset_import.append(helper.make_opsetid("local", 1))
    assert_same(model, rewritten(model)[0], g.feeds, calls=1)

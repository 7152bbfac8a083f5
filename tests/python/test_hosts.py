"""What is assumed of a host is tried first, and a host that has changed gives its own result."""

import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import headwise
import headwise.keras
import headwise.torch
import headwise.transformers
from headwise._engine import hosts


@pytest.fixture
def assume(monkeypatch):
    monkeypatch.setattr(hosts, "ASSUMPTIONS", [])
    return hosts.assumption("torch", "a name", purpose="a test", otherwise="nothing is served")


@pytest.mark.parametrize(("check", "cause"), [(lambda: False, "behaves differently"), (lambda: {}["gone"], "KeyError")])
def test_a_mismatch_is_reported(assume, check, cause):
    with pytest.warns(headwise.FallbackWarning, match=f"torch has changed a name .*{cause}.*so nothing is served"):
        assert not assume(check).holds()


@pytest.mark.parametrize("caller", ["compile", "export", "modes"])
def test_a_check_runs_once_and_outside_the_callers_modes(assume, caller):
    seen = []

    @assume
    def plain():
        x = torch.ones(2, 2) @ torch.ones(2, 2)
        seen.append((type(x), x.device.type, x.dtype, x.tolist(), torch.is_grad_enabled()))
        return True

    class Model(torch.nn.Module):
        def forward(self, x):
            return x + 1 if plain.holds() and plain.unsupported_reason() is None else x

    x = torch.zeros(1)
    if caller == "compile":
        assert torch.compile(Model(), fullgraph=True, backend="eager")(x) == 1
    elif caller == "export":
        assert torch.export.export(Model(), (x,)).module()(x) == 1
    else:
        with torch.device("meta"), torch.autocast("cpu"), torch.no_grad(), FlopCounterMode(display=False) as counter:
            assert Model()(x) == 1
        assert counter.get_total_flops() == 0
    assert seen == [(torch.Tensor, "cpu", torch.float32, [[2, 2], [2, 2]], True)]


def test_every_assumption_holds_and_its_check_leaves_no_trace(monkeypatch, calls):
    for assumption in hosts.ASSUMPTIONS:
        monkeypatch.setattr(assumption, "mismatch", None)
    state = torch.get_rng_state()
    assert [reason for x in hosts.ASSUMPTIONS if (reason := x.unsupported_reason())] == []
    assert torch.equal(torch.get_rng_state(), state)
    assert calls() == (0, 0, 0)


def test_check_prints_each_assumption(cli):
    changed = hosts.Assumption("keras", "a name", "a test", "nothing is served", lambda: False)
    try:
        text, report = cli("check").out, cli("check", "--json").out
    finally:
        hosts.ASSUMPTIONS.remove(changed)
    assert "CHANGED this version of keras has changed a name" in text
    printed = {(host["name"], x["name"]) for host in json.loads(report)["hosts"] for x in host["assumptions"]}
    assert printed == {(x.host, x.name) for x in (*hosts.ASSUMPTIONS, changed)}

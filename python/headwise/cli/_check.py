from typing import Annotated

import typer

from ._output import AsJson, console, print_json


def check(
    as_json: AsJson = False,
    hosts: Annotated[
        bool,
        typer.Option(
            help="Also test that Headwise works with the installed PyTorch, transformers, Keras and ONNX Runtime."
        ),
    ] = True,
) -> None:
    """Test this installation, and print its version, instruction set and number of threads."""
    from .._diagnostics.machine import describe_machine
    from .._diagnostics.self_test import check_hosts, self_test

    machine = describe_machine()
    outcomes = list(self_test())
    passed = all(outcome.passed for outcome in outcomes)
    reports = check_hosts() if hosts else ()
    if as_json:
        print_json(machine | {"self_test": [x._asdict() for x in outcomes], "hosts": list(reports), "passed": passed})
    else:
        out = console()
        out.print("Headwise {version}, built with {compiler}, on Python {python}, {system}".format(**machine))
        out.print(f"Processor: {machine['processor']}")
        out.print(f"Instruction set: {machine['isa']} (available: {', '.join(machine['available_isas'])})")
        products = ", ".join(f"{name} for {dtype} inputs" for dtype, name in machine["products"].items())
        out.print(f"Products: {products} (available: {', '.join(machine['available_products'])})")
        out.print(f"CUDA: {machine['cuda']}")
        out.print(f"Threads: {machine['threads']}\n")
        for outcome in outcomes:
            verdict = "ok" if outcome.passed else "FAILED"
            out.print(f"  {verdict:7}{outcome.name:36}error {outcome.error:.1e}, allowed {outcome.allowed:.0e}")
        for host in reports:
            out.print(f"\n{host['name']} {host['version']}")
            if host["import_error"]:
                out.print(f"  Its adapter cannot be imported: {host['import_error']}")
            for x in host["assumptions"]:
                out.print(f"  CHANGED {x['mismatch']}" if x["mismatch"] else f"  ok     {x['name']}: {x['purpose']}")
        out.print(f"\nSelf-test {'passed' if passed else 'FAILED'}.")
    raise typer.Exit(0 if passed else 1)

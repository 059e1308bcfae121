"""The entry point of all benchmarks."""

import json
import pkgutil
from importlib import import_module

import click

import benchmarks

NAMES = [
    module.name
    for module in pkgutil.iter_modules(benchmarks.__path__)
    if not module.ispkg and not module.name.startswith("_")
]


@click.command()
@click.argument("name", type=click.Choice(NAMES))
@click.argument("parts", nargs=-1)
def main(name, parts):
    """Run PARTS of a benchmark, or by default all of its parts.

    NAS_REFERENCE_DATA names the directory of real data. Finished runs are cached under benchmarks/results/, so the same
    command resumes. Delete that directory to measure changed code.
    """
    functions = import_module(f"benchmarks.{name}").PARTS
    if unknown_parts := set(parts) - functions.keys():
        raise click.UsageError(f"{name} has no part {min(unknown_parts)!r}; its parts are {', '.join(functions)}")
    for part in parts or functions:
        print(f"\n== {name} {part}", flush=True)
        if (result := functions[part]()) is not None:
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")

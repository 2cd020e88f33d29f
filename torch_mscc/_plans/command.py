"""python -m torch_mscc plan"""

import argparse
import runpy
import sys
from collections.abc import Iterable
from pathlib import Path

from torch_mscc._plans.plan import Plan, Program, load
from torch_mscc._units import spell_nodes


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, help="Python that defines a program, or a plan's own file")
    add("--ranks", help="to compile for: such as 8, or 4+4 for two nodes")
    add("--name", help="of the program, if the file has several")
    add("--out", "-o", type=Path, metavar="FILE", help="write the plan")
    add("--draw", action="store_true", help="print its schedule")


def programs_in(file: Path) -> list[Program]:
    found = [value for value in runpy.run_path(str(file)).values() if isinstance(value, Program)]
    if not found:
        raise ValueError(f"{file} has no function with @plans.program")
    return found


def plans_in(files: Iterable[Path]) -> list[Plan]:
    """Programs are compiled for the default group."""
    plans: list[Plan] = []
    for file in files:
        plans += (
            [one.compile() for one in programs_in(file)] if file.suffix == ".py" else [load(file)]
        )
    if len({plan.name for plan in plans}) < len(plans):
        raise ValueError("two of the plans have the same name")
    return plans


def _plan(arguments: argparse.Namespace) -> Plan:
    if arguments.file.suffix != ".py":
        if arguments.ranks or arguments.name:
            raise ValueError("--ranks and --name are for a .py file; a plan's file has its own")
        return load(arguments.file)
    if not arguments.ranks:
        raise ValueError("say what to compile for: --ranks 8, or --ranks 4+4 for two nodes")
    programs = programs_in(arguments.file)
    chosen = [program for program in programs if arguments.name in (None, program.name)]
    if len(chosen) != 1:
        raise ValueError(f"--name must be one of {', '.join(each.name for each in programs)}")
    return chosen[0].compile(arguments.ranks)


def run(arguments: argparse.Namespace) -> int:
    try:
        if arguments.out and arguments.out.suffix == ".py":
            raise ValueError("--out takes the plan as JSON, and would overwrite a program")
        plan = _plan(arguments)
        if arguments.out:
            plan.save(arguments.out)
    except (OSError, ValueError) as error:
        print(f"plan: {str(error).removeprefix('mscc: ')}", file=sys.stderr)
        return 1
    if arguments.draw:
        print(plan.draw())
    print(f"{plan.name} is a right {plan.collective} on {spell_nodes(plan.nodes)} ranks")
    return 0

"""The arguments of the tuner, and its run."""

import argparse
import os
import sys
import time
import warnings
from pathlib import Path

import torch.distributed as dist

from torch_mscc import _binding, _launch
from torch_mscc._bench import command as bench
from torch_mscc._bench import timing
from torch_mscc._bench.agreement import Unable, everywhere
from torch_mscc._bench.named import COLLECTIVES, require_fit
from torch_mscc._bench.watchdog import Watchdog
from torch_mscc._channels import membership
from torch_mscc._plans.command import plans_in
from torch_mscc._tuner import table
from torch_mscc._tuner.search import Search
from torch_mscc._units import spell_bytes, spell_nodes

DEFAULT_SIZES = {"cuda": "1K..256M", "cpu": "16..4M"}
ROUND_SECONDS = 0.004


def configure(parser: argparse.ArgumentParser) -> None:
    bench.configure_job(parser)
    add = parser.add_argument
    add(
        "--op",
        type=bench.names_from(COLLECTIVES),
        default=list(COLLECTIVES)[:3],
        help=f"any of {', '.join(COLLECTIVES)} (default: the first three)",
    )
    add(
        "--sizes",
        type=lambda text: bench.parse_sizes(text, factor=2),
        help="such as 1K,32M, or 1K..256M for steps of two",
    )
    add(
        "--out",
        "-o",
        type=bench.output_file,
        default="mscc-tuning.json",
        metavar="FILE",
        help="the table, whose other entries and operations stay (default: %(default)s)",
    )


def _tune(arguments: argparse.Namespace) -> None:
    began, out = time.monotonic(), Path(arguments.out)
    device, _, hardware = bench.join(arguments)
    nodes = membership.describe(dist.group.WORLD, "cpu")["nodes"]
    if not nodes:
        raise Unable("a table is for groups of at most 64 ranks")
    if len(nodes) > 1 and not arguments.plan:
        raise Unable(
            "over several nodes only plans compete with the default: name some with --plan"
        )
    everywhere(lambda: dist.get_rank() or table.read(out))
    plans = {plan.name: plan for plan in everywhere(lambda: plans_in(arguments.plan))}
    sizes = sorted({*(arguments.sizes or bench.parse_sizes(DEFAULT_SIZES[device.type], factor=2))})
    ops = list(dict.fromkeys(arguments.op))
    for plan in plans.values():
        if plan.collective not in (COLLECTIVES[op] for op in ops):
            raise Unable(f"{plan.name} is a plan for {plan.collective}, which --op leaves out")
        require_fit(plan)
    timer = timing.Timer(device, Watchdog(bench.PATIENCE_SECONDS), bench.say, ROUND_SECONDS)
    search = Search(timer, bench.DTYPES[bench.dtype_of(arguments)], plans, bench.say)

    bench.say(f"tuning {spell_nodes(nodes)} ranks; {hardware}. The times are the default's.")
    found = [rule for op in ops for rule in search.explore(op, sizes)]
    rules = search.confirm(found, sizes)
    everywhere(
        lambda: None if dist.get_rank() else table.write(out, search.about, ops, rules, plans)
    )
    if best := min(rules, key=lambda rule: rule.ratio, default=None):
        span = " to ".join(dict.fromkeys(map(spell_bytes, (best.least, best.most))))
        bench.say(
            f"the best gain is {1 / best.ratio:.2f} times, in {best.op} of {span}: {best.choice}"
        )
    else:
        why = "no gain held when it was timed again" if found else "nothing was clearly faster"
        bench.say(f"the default stays at all these sizes: {why}")
    bench.say(
        f"wrote {len(rules)} rule{'s' * (len(rules) != 1)} in {time.monotonic() - began:.0f} s; "
        f"to use the table: export MSCC_TUNING={out.resolve()}"
    )


def run(arguments: argparse.Namespace) -> int:
    if complaint := bench.complaint_about_job(arguments):
        print(f"tune: {complaint}", file=sys.stderr)
        return 2
    bench.set_choices_aside()  # the default is the yardstick
    if "RANK" not in os.environ:
        _binding.load()
        return _launch.run_ranks(bench.own_command(), *bench.size_of_job(arguments))
    warnings.filterwarnings("ignore", category=FutureWarning)  # later torches rename some calls
    try:
        _tune(arguments)
    except (timing.Failure, Unable) as error:
        if dist.get_rank() == 0:
            print(f"tune: {error}", file=sys.stderr)
        return 1
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    return 0

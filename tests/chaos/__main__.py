"""python -m chaos, from the folder `tests`."""

import argparse
import os
import signal
import sys
from functools import partial

from chaos import faults, partitions
from chaos.campaign import Campaign
from chaos.hosts import Hosts
from chaos.rig import OneMachine

_SHOWN = 40


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m chaos", description="Run a chaos campaign.")
    add = parser.add_argument
    add("--seed", type=int, default=1)
    add("--faults", type=int, default=50, metavar="N")
    add("--pace", type=float, default=2, metavar="SECONDS", help="between faults, at least")
    add("--namespaces", action="store_true", help="separate hosts, and partitions (needs root)")
    add("--only", default="", metavar="TEXT", help="only faults with this in their name")
    add("--keep", action="store_true", help="keep the logs even if all is well")
    args = parser.parse_args()
    if args.namespaces and os.geteuid():
        parser.error("--namespaces needs root")
    every = partitions.HOST_FAULTS if args.namespaces else faults.PROCESS_FAULTS
    if not (kinds := [kind for kind in every if args.only in kind.name]):
        parser.error(f"--only matches none of: {', '.join(kind.name for kind in every)}")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Hosts() if args.namespaces else OneMachine() as rig:
        print(f"seed {args.seed}, in {rig.root}", flush=True)
        rig.keep = True
        campaign = Campaign(rig, args.seed, partial(print, flush=True))
        outcome = campaign.run(faults.plan(kinds, args.faults, args.seed), args.pace)
        rig.keep = args.keep or bool(outcome.breaches)
    for breach in outcome.breaches[:_SHOWN]:
        print(f"BREACH {breach.rule}: {breach.detail}")
    print(outcome.summary())
    return 1 if outcome.breaches else 0


if __name__ == "__main__":
    sys.exit(main())

"""Both policies on the reference material's logs, on their own machines and on other sizes."""

import json
import subprocess
import sys
import time
from pathlib import Path

TRACES = Path(__file__).parents[3] / "shared" / "traces"
MACHINES = (
    ("KTH-SP2", 100),
    ("KTH-SP2", 112),
    ("CEA-Curie-sample", 93_312),
    ("CEA-Curie-sample", 80_640),
)


def main():
    if not TRACES.is_dir():
        print(f"Skipped: there is no {TRACES}.")
        return
    print("| Log | Processors | Policy | Slowdown | Mean wait | Longest wait | Replayed in |")
    print("|" + " --- |" * 7)
    for name, processors in MACHINES:
        for policy in ("easy", "short-first"):
            command = [sys.executable, "-m", "rota_cli.rota", "simulate", TRACES / f"{name}.swf.gz"]
            options = ["--json", f"--processors={processors}", f"--policy={policy}"]
            began = time.monotonic()
            report = json.loads(subprocess.check_output([*command, *options]))
            print(
                f"| {name} | {processors:,} | {policy} | {report['mean_bounded_slowdown']:.1f} "
                f"| {report['mean_wait_s']:,.0f} s | {report['max_wait_s']:,} s "
                f"| {time.monotonic() - began:.0f} s |",
                flush=True,
            )

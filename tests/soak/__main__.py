"""`make soak`: prints what it found, and exits with 1 unless the server passed."""

import argparse
import os
import sys

from tests.soak.report import describe, failures
from tests.soak.rounds import CALLS_PER_ROUND, soak

parser = argparse.ArgumentParser(prog="make soak ARGS=", description=__doc__)
parser.add_argument("--rounds", type=int, default=10, help=f"of {CALLS_PER_ROUND:,} calls each; at least 4")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--model", help="a name from tests/models/tiny.py, such as the hybrid qwen3.5")
parser.add_argument("--leak", type=int, default=0, metavar="BYTES", help="plants a leak in every call")
parser.add_argument("--clients", type=int, choices=range(1, 17), metavar="1..16", help="client processes")
parser.set_defaults(clients=min(max(1, os.cpu_count() // 4), 4))
arguments = parser.parse_args()
if arguments.rounds < 4:
    parser.error("judging memory takes at least 4 rounds")

findings = soak(arguments.rounds, arguments.seed, arguments.clients, arguments.model, arguments.leak)
print(describe(findings))
problems = failures(findings)
print("\n".join(f"FAILED: {problem}" for problem in problems) or "PASSED")
sys.exit(bool(problems))

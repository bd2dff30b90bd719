"""`safe-rl example` writes a small synthetic log, to try the other commands on."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from safe_rl.data import files
from safe_rl.envs import offers_log

# Every number in this file is made up. The manual's examples depend on them, and the default log
# must stay equal to examples/website_log.csv.
_USERS = 1200
_MAX_VISITS = 3
_RAW_CUSTOMERS = 20_000


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    add = parser.add_argument
    add(
        "-o",
        "--output",
        type=Path,
        default=Path("website_log.csv"),
        help="the new file to write (default: %(default)s)",
    )
    add("--raw", action="store_true", help="write a log of customers and offers, with raw features")


def run(args: argparse.Namespace) -> int:
    """Write the log."""
    if args.output.exists():
        raise ValueError(f"{args.output} exists; name a new file with -o")
    table = offers_log(_RAW_CUSTOMERS) if args.raw else website_log()
    files.write(table, args.output)
    print(f"Wrote {len(table):,} synthetic rows to {args.output}")
    return 0


def website_log() -> pd.DataFrame:
    """Return the log of a site that shows each user a discount or a story, on up to three visits.

    The column `bargain`, from 0 to 4, says how much the user prefers discounts. The site's policy
    barely uses that. The candidate, whose probabilities are in `new_prob`, uses it more.
    """
    rng = np.random.default_rng(0)
    rows = []
    for user in range(_USERS):
        bargain = int(rng.integers(5))
        site_discount_prob = 0.5 + 0.05 * (bargain - 2)
        new_discount_prob = 0.5 + 0.175 * (bargain - 2)
        for visit in range(_MAX_VISITS):
            if rng.random() < site_discount_prob:
                shown = "discount"
                appeal = bargain / 4
                action_prob = site_discount_prob
                new_prob = new_discount_prob
            else:
                shown = "story"
                appeal = (4 - bargain) / 4
                action_prob = 1 - site_discount_prob
                new_prob = 1 - new_discount_prob
            click = int(rng.random() < 0.05 + 0.45 * appeal)
            comeback_prob = 0.5 + 0.4 * click
            done = visit == _MAX_VISITS - 1 or rng.random() > comeback_prob
            rows.append(
                {
                    "user": f"u{user:04}",
                    "step": visit,
                    "bargain": bargain,
                    "shown": shown,
                    "action_prob": round(action_prob, 3),
                    "new_prob": round(new_prob, 3),
                    "click": click,
                    "done": int(done),
                }
            )
            if done:
                break
    return pd.DataFrame(rows)

"""`safe-rl example`: a small synthetic log, to try the other commands on."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from safe_rl.data import files
from safe_rl.envs import offers_log

_USERS, _VISITS, _CUSTOMERS = 1200, 3, 20_000


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    parser.add_argument("-o", "--output", type=Path, default=Path("website_log.csv"))
    parser.add_argument(
        "--raw", action="store_true", help="customers and offers, with raw features"
    )


def run(args: argparse.Namespace) -> int:
    """Write the log."""
    if args.output.exists():
        raise ValueError(f"{args.output} exists; name a new file with -o")
    table = offers_log(_CUSTOMERS) if args.raw else website_log()
    files.write(table, args.output)
    print(f"Wrote {len(table):,} synthetic rows to {args.output}")
    return 0


def website_log() -> pd.DataFrame:
    """Users see a discount or a story on up to three visits; bargain hunters prefer discounts.

    The site barely targets. The candidate, in `new_prob`, targets harder.
    """
    rng, rows = np.random.default_rng(0), []
    for user in range(_USERS):
        bargain = int(rng.integers(5))
        for visit in range(_VISITS):
            site, new = 0.5 + 0.05 * (bargain - 2), 0.5 + 0.175 * (bargain - 2)
            discount = rng.random() < site
            fit = (bargain if discount else 4 - bargain) / 4
            click = int(rng.random() < 0.05 + 0.45 * fit)
            done = visit == _VISITS - 1 or rng.random() > 0.5 + 0.4 * click
            chances = (round(p if discount else 1 - p, 3) for p in (site, new))
            shown = "discount" if discount else "story"
            rows.append((f"u{user:04}", visit, bargain, shown, *chances, click, int(done)))
            if done:
                break
    names = ["user", "step", "bargain", "shown", "action_prob", "new_prob", "click", "done"]
    return pd.DataFrame(rows, columns=names)

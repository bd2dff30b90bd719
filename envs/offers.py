"""A synthetic table of customers and the offers made to them, as an analyst might have it.

All the numbers here are arbitrary.
"""

import numpy as np
import pandas as pd

FEATURES = ["country", "income", "age", "member"]
OFFERS = ["call", "coupon", "email"]


def customers(n: int, rng: np.random.Generator) -> pd.DataFrame:
    """Draw `n` customers. Each has a category, a skewed number with gaps, a number and a flag."""
    income = rng.lognormal(10.4, 0.9, n).round()
    return pd.DataFrame(
        {
            "country": rng.choice(["DE", "ES", "FR", "PL"], n, p=[0.4, 0.15, 0.3, 0.15]),
            "income": np.where(rng.random(n) < 0.15, np.nan, income),
            "age": rng.integers(18, 80, n),
            "member": rng.random(n) < 0.3,
        }
    )


def chances(rows: pd.DataFrame) -> np.ndarray:
    """Return each customer's chance of a sale after each offer, with shape (customers, offers).

    One offer adds 0.2 to that chance. Which one depends on the country and on the income.
    """
    in_de_or_pl = rows["country"].isin(["DE", "PL"])
    has_high_income = rows["income"] > 45_000
    best_offer = (in_de_or_pl + 2 * has_high_income).to_numpy() % len(OFFERS)
    base_chance = 0.1 + 0.15 * rows["member"].to_numpy() + 0.002 * rows["age"].to_numpy()
    return base_chance[:, None] + 0.2 * (best_offer[:, None] == np.arange(len(OFFERS)))


def logging_probs(rows: pd.DataFrame) -> np.ndarray:
    """Return the behaviour policy's probability of each offer. It calls members more often."""
    return np.where(rows[["member"]], [0.5, 0.25, 0.25], [0.2, 0.4, 0.4])


def log(n: int, seed: int) -> pd.DataFrame:
    """Return a log with one row for each of `n` customers: their features, offer and outcome."""
    rng = np.random.default_rng(seed)
    rows = customers(n, rng)
    probs = logging_probs(rows)
    offers = (rng.random((n, 1)) > probs.cumsum(axis=1)[:, :-1]).sum(axis=1)
    each_row = np.arange(n)
    sales = rng.random(n) < chances(rows)[each_row, offers]
    rows.insert(0, "customer", [f"c{seed}-{number}" for number in range(n)])
    return rows.assign(
        offer=np.array(OFFERS)[offers], action_prob=probs[each_row, offers], sale=sales.astype(int)
    )

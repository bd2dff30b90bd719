"""A synthetic table of customers and offers, as an analyst might have it."""

import numpy as np
import pandas as pd

FEATURES = ["country", "income", "age", "member"]
OFFERS = ["call", "coupon", "email"]


def customers(n: int, rng: np.random.Generator) -> pd.DataFrame:
    """A category, a skewed number with gaps, a plain number and a flag."""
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
    """Of a sale after each offer. The best depends on the country and on a threshold of income."""
    best = (rows["country"].isin(["DE", "PL"]) + 2 * (rows["income"] > 45_000)).to_numpy() % 3
    usual = 0.1 + 0.15 * rows["member"].to_numpy() + 0.002 * rows["age"].to_numpy()
    return usual[:, None] + 0.2 * (best[:, None] == np.arange(len(OFFERS)))


def logging_probs(rows: pd.DataFrame) -> np.ndarray:
    """The shop calls members more often."""
    return np.where(rows[["member"]], [0.5, 0.25, 0.25], [0.2, 0.4, 0.4])


def log(n: int, seed: int) -> pd.DataFrame:
    """One row a customer."""
    rng = np.random.default_rng(seed)
    rows = customers(n, rng)
    probs, at = logging_probs(rows), np.arange(n)
    offers = (rng.random((n, 1)) > probs.cumsum(axis=1)[:, :-1]).sum(axis=1)
    rows.insert(0, "customer", [f"c{seed}-{number}" for number in range(n)])
    sales = (rng.random(n) < chances(rows)[at, offers]).astype(int)
    return rows.assign(offer=np.array(OFFERS)[offers], action_prob=probs[at, offers], sale=sales)

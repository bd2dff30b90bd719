"""The rule that runs today: call members, and send everyone else an e-mail."""

import numpy as np
import pandas as pd

import safe_rl as srl

OFFERS = ["call", "coupon", "email"]


def by_membership(customers: pd.DataFrame) -> np.ndarray:
    """Return the probability of each offer for each customer."""
    return np.where(customers[["member"]], [1, 0, 0], [0, 0, 1])


# A record holds no code, so every process that opens it is handed the rule again.
CUSTOM_OBJECTS = {"rule": srl.from_function(by_membership, labels=OFFERS)}

"""Sends made-up customers to service.py, and reports each sale some customers later."""

import argparse
import collections
import json

import numpy as np
import requests

from safe_rl.envs import offers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url")
parser.add_argument("--customers", type=int, default=30_000)
parser.add_argument("--seed", type=int, default=0, help="give each run its own")
args = parser.parse_args()
session = requests.Session()


def post(route: str, body: dict) -> dict:
    """Send one request to the service, and return its reply."""
    response = session.post(f"{args.url}/{route}", json=body, timeout=60)
    response.raise_for_status()
    return response.json()


rng = np.random.default_rng(args.seed)
customers = offers.customers(args.customers, rng)
rows = json.loads(customers.to_json(orient="records"))  # with null for each gap
sales_due = collections.defaultdict(list)  # visits, by the customer after whom they are reported
for number, (row, chances) in enumerate(zip(rows, offers.chances(customers), strict=True)):
    visit = f"visit-{args.seed}-{number}"
    offer = post("offer", {"visit": visit, "customer": row})["offer"]
    if rng.random() < chances[offers.OFFERS.index(offer)]:
        sales_due[min(number + rng.integers(50), args.customers - 1)].append(visit)
    for bought in sales_due.pop(number, []):
        post("sale", {"visit": bought})

"""Measure the published figures against their targets."""

import sys

from experiments import (
    deployment,
    durability,
    efficiency,
    growth,
    learning,
    peers,
    scale,
    speed,
    trials,
)

PARTS = {
    "learning": learning.learning,
    "searches": learning.searches,
    "efficiency": efficiency.efficiency,
    "blend": deployment.blend,
    "stage": deployment.stage,
    "pendulum": deployment.pendulum,
    "speed": speed.speed,
    "kfold": speed.kfold,
    "peers": peers.peers,
    "scale": scale.scale,
    "growth": growth.growth,
    "kills": durability.kills,
    "histories": durability.histories,
}

if __name__ == "__main__":
    sys.exit(trials.main(__doc__, PARTS, "results/benchmark"))

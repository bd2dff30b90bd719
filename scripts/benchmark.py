"""Measure the figures of docs/benchmarks.md."""

import sys

from experiments import (
    deployment,
    durability,
    efficiency,
    faults_tables,
    fine_tuning,
    growth,
    images,
    learning,
    levels,
    limits,
    peers,
    scale,
    sepsis,
    serving,
    speed,
    tables,
    toy_text,
    trials,
)

PARTS = {
    "levels": levels.levels,
    "tuned": levels.tuned,
    "curve": levels.curve,
    "toy-text": toy_text.toy_text,
    "fine-tuning": fine_tuning.fine_tuning,
    "learning": learning.learning,
    "searches": learning.searches,
    "efficiency": efficiency.efficiency,
    "power": limits.power,
    "hazards": limits.hazards,
    "walker": limits.walker,
    "constraint-costs": limits.costs,
    "features": tables.features,
    "reading": tables.reading,
    "table-memory": tables.memory,
    "implied": faults_tables.power,
    "sepsis": sepsis.sepsis,
    "sepsis-episodes": sepsis.episodes_needed,
    "comparisons": serving.comparisons,
    "delays": serving.delays,
    "tickets": serving.tickets,
    "predict": serving.predict,
    "blend": deployment.blend,
    "stage": deployment.stage,
    "pendulum": deployment.pendulum,
    "speed": speed.speed,
    "kfold": speed.kfold,
    "peers": peers.peers,
    "scale": scale.scale,
    "growth": growth.growth,
    "images": images.images,
    "kills": durability.kills,
    "histories": durability.histories,
}

if __name__ == "__main__":
    sys.exit(trials.main(__doc__, PARTS, "results/benchmark"))

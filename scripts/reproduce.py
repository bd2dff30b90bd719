"""Regenerate the thesis's experiments, with our default beside its methods. A rerun resumes."""

import sys

from experiments import chapter3, chapter4, chapter5, trials

PARTS = (
    chapter3.estimators,
    chapter4.gamma,
    chapter4.bounds,
    chapter4.risk,
    chapter5.spi,
    chapter5.daedalus,
)

if __name__ == "__main__":
    sys.exit(trials.main(__doc__, {part.__name__: part for part in PARTS}, "results/reproduce"))

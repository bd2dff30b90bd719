"""A test that is yet to run, on more episodes like those on which its candidate has been scored."""

from dataclasses import dataclass

from safe_rl.evaluation.evidence import Evidence
from safe_rl.evaluation.planning.power import Spread, summarised


@dataclass(frozen=True)
class PilotedTest:
    """A `PilotedTest` has the noise of a pilot log, at any gain. Its numbers are normalised.

    Attributes:
        spread: The distribution of the pilot's samples.
        samples_per_episode: How many independent samples the bound gets for each logged episode.
        scale: What a unit of gain adds to the samples' mean. Sampling weights make it less than 1.
    """

    spread: Spread
    samples_per_episode: float
    scale: float
    gains = (-1.0, 1.0)

    @classmethod
    def of(cls, evidence: Evidence, train_fraction: float) -> "PilotedTest":
        """Describe a test of which a search would first take a share of the episodes."""
        samples = evidence.samples.against(evidence.samples.estimate)
        design = evidence.design
        weights = design.sampling_weights
        return cls(
            spread=Spread(*summarised(samples.values), floor=samples.low),
            samples_per_episode=(1 - train_fraction) * len(samples) / len(evidence.log.identities),
            scale=1.0 if weights is None else float(weights.mean() / design.max_weight),
        )

    def tested(self, episodes: float) -> float:
        """Return how many samples the bound gets from a log of some size."""
        return self.samples_per_episode * episodes

    def spreads(self, gain: float, episodes: float, delta: float) -> list[Spread]:
        """Return the samples' distribution, moved so that their mean is the gain."""
        spread = self.spread
        values = (spread.values - spread.mean) / self.scale + gain
        floor = (spread.floor - spread.mean) / self.scale + gain
        return [Spread(values, spread.chances, floor)]

"""What a decision remembers of its test, so that a report can gather the evidence again."""

from dataclasses import dataclass

from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators.trace import Candidate
from safe_rl.evaluation.evidence import Evidence
from safe_rl.evaluation.question import Question


@dataclass(frozen=True)
class Trail:
    """A `Trail` holds a test's question about the return. Unlike evidence, it holds no episodes.

    Attributes:
        candidate: The candidate that the verdict concerns, whether or not it passed.
        question: What was bounded, with the estimator and the pilot that were chosen.
        spec: The spec that the tested episodes had.
    """

    candidate: Candidate
    question: Question
    spec: ReturnSpec

    @classmethod
    def of(cls, evidence: Evidence) -> "Trail":
        """Return the trail that leads back to some evidence."""
        question = Question(evidence.quantity, evidence.method, tuned=True, pilot=evidence.pilot)
        return cls(evidence.candidate, question, evidence.data.spec)

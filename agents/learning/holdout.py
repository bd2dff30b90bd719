"""The rules for what becomes of test episodes once they have been tested."""

from dataclasses import dataclass

from safe_rl.gate import Decision

_KEPT = "The test set is kept between tests, as in the thesis, so the error rate may exceed δ."


@dataclass(frozen=True)
class Holdout:
    """A `Holdout` rule says whether tested episodes stay in the test set, or go on to train.

    Attributes:
        kept_after_failure: Whether they stay after a test that deploys nothing.
        kept_after_pass: Whether they stay after a test that deploys a policy. Candidates are then
            also judged on them, as in line 10 of the thesis's Daedalus2.
    """

    kept_after_failure: bool
    kept_after_pass: bool

    @property
    def always_tests(self) -> bool:
        """Whether to test in every iteration, as the thesis does, even if no pass is predicted."""
        return self.kept_after_failure

    def caveats(self, *, policy_has_changed: bool) -> tuple[str, ...]:
        """Return the reasons why a test under this rule is only approximate."""
        # The thesis counts Daedalus2 as exact for as long as the starting policy runs (§5.5).
        is_reused = policy_has_changed if self.kept_after_pass else self.kept_after_failure
        return (_KEPT,) if is_reused else ()

    def releases(self, decision: Decision, *, compares: bool) -> bool:
        """Return whether the test episodes become training episodes after a decision.

        Args:
            compares: Whether the test is against the running policy. Such a test has no use for
                the episodes of an earlier one.
        """
        if decision.deployed:
            return compares or not self.kept_after_pass
        return not self.kept_after_failure


TEST_ONCE = Holdout(kept_after_failure=False, kept_after_pass=False)
"""The default, and the only rule under which every decision is exact."""

KEEP_UNTIL_A_PASS = Holdout(kept_after_failure=True, kept_after_pass=False)
"""The rule of Algorithm 5.7 as the thesis gives it, which `keep_test_set=True` asks for."""

KEEP_ALWAYS = Holdout(kept_after_failure=True, kept_after_pass=True)
"""The rule of Daedalus2, which is Algorithm 5.7 without line 12."""

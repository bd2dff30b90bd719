"""Figures stay readable at any length of a run."""

from itertools import pairwise

import pandas as pd
import pytest

from safe_rl.report import plots


@pytest.mark.parametrize("steps", [1, 500_000, 1_000_000, 10_000_000])
def test_the_labels_of_the_steps_are_distinct_and_do_not_overlap(steps):
    episode = {"actor": "learner", "return": 1, "floor": 0, "budget": 2, "balance": 2}
    figure = plots.budget_curve(pd.DataFrame({"steps": [1, steps, steps], **episode}))
    figure.draw_without_rendering()
    for left, right in pairwise(figure.axes[-1].get_xticklabels()):
        assert left.get_text() != right.get_text()
        assert not left.get_window_extent().overlaps(right.get_window_extent())

"""The base class of the policies that a search can move."""

from safe_rl.policies.adjusted import AdjustedPolicy as AdjustedPolicy
from safe_rl.policies.layered import Parametric as Parametric
from safe_rl.policies.searchable import searchable as searchable

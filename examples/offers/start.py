"""Creates the record, once: python start.py offers.db"""

import sys

from rule import CUSTOM_OBJECTS

import safe_rl as srl

first = srl.policies.exploring(CUSTOM_OBJECTS["rule"], share=0.5)
sale_or_none = srl.ReturnSpec(1, reward_range=(0, 1))
agent = srl.Daedalus(first, None, spec=sale_or_none, episodes_per_iteration=4000, seed=0)
live = agent.deploy(sys.argv[1], wait=5, default_reward=0.0)  # a real shop might wait for a day
live.watch(rho_minus=0.25, rollback=True)

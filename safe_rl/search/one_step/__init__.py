"""Searches for logs of one decision an episode, in which every action can be scored in every row.

`scores.py` gives those scores. `rules.py` searches decision trees over them, with the splits of
`splits.py` and the searches of `exhaustive.py` and `polishing.py`. `ranking.py` ranks rows by gain
for each unit of cost. Both keep to limits through `aiming.py`.
"""

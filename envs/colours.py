"""The RGB colours that our envs share when they are rendered."""

AGENT = (33, 102, 172)  # blue
GOAL = (77, 172, 38)  # green
LINE = (120, 120, 120)  # grey

"""What we know of other people's envs: their layers, their limits, their recipes, their noise."""

"""Episodes: their columns and files, their collection from envs and their import from tables."""

"""Plots, and the HTML report on a decision for the person who signs it off."""

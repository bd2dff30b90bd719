"""Plots, and the page for the person who signs off."""

"""Agents that learn, and replace their policy only with one that the gate has passed."""

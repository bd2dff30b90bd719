"""Policies that read a table's raw rows, and give its own action labels."""

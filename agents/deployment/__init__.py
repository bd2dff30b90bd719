"""Serving a policy, and testing, staging, watching and rolling back its successors."""

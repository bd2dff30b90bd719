"""Serving a policy, and testing, staging, watching and rolling back its successors.

`safe_deployment.py` is the entrance. Each of its calls goes to one module:

- `propose` to `proposals.py`, and then `deciding.py`;
- `stage` to `staging.py`, whose state is kept by `trial/`;
- `watch` to `watching.py`, whose state is kept by `watch/`;
- `rollback` to `rollbacks.py`;
- `save` to `snapshot.py`, and `load` to `opening.py`.

They all reach the record through `store.py`, as the commands do. Only `succession.py` changes which
policy runs.
"""

"""The policies that a record stores, of which only a few stay in memory."""

import re
import uuid
import weakref
from contextlib import suppress
from typing import Any

from safe_rl._types import CustomObjects
from safe_rl.policies import Policy, storage
from safe_rl.storage.database import Documents

# Enough for the running policy, a candidate on trial, and two whose last episodes are still ending.
_MOST_RECENT = 4
_FINGERPRINTS = "fingerprint/"  # followed by a policy's key, it names the policy's fingerprint
_FORMAT_1_KEY = re.compile("[0-9a-f]{16}")  # format 1 stores a policy under its fingerprint


class StoredPolicies:
    """Stores policies under keys, and builds each from its stored form when it is asked for.

    A policy stays in memory while it is among those last used, or while anything else refers to it.
    A policy that was handed in and cannot be rebuilt, such as one of the user's own class, stays
    for good. No key is ever used for two policies, so what is in memory stays right even if the
    file is restored from a copy.

    Args:
        documents: The record's documents.
        custom_objects: As in `load_policy`.
    """

    def __init__(self, documents: Documents, custom_objects: CustomObjects | None) -> None:
        self.documents = documents
        self.custom_objects = custom_objects or {}
        self._in_memory: weakref.WeakValueDictionary[str, Policy] = weakref.WeakValueDictionary()
        # These two hold the references that keep a policy in memory.
        self._recent: dict[str, Policy] = {}  # the one last used comes last
        self._pinned: dict[str, Policy] = {}  # handed in, and not yet known to be rebuildable
        self._keys_by_id: dict[int, str] = {}
        self._fingerprints: dict[str, str] = {}

    @property
    def _has_a_file(self) -> bool:
        """Whether the record is a file. A record in memory only refers to a policy handed in."""
        return self.documents.database.path is not None

    def keep(self, policy: Policy) -> str:
        """Store a policy, inside a transaction, and return the key for entries to name it by."""
        key = self._keys_by_id.get(id(policy), "")
        if self._in_memory.get(key) is not policy:  # Python reuses the id of a dead object
            key = f"policy/{uuid.uuid4().hex}"
        if self._has_a_file and not self.documents.has(key):
            self.documents.put(key, policy.to_state())
        self._fingerprints[key] = policy.fingerprint
        self.documents.put(_FINGERPRINTS + key, self._fingerprints[key])
        self._in_memory[key] = policy
        self._pinned[key] = policy
        self._keys_by_id[id(policy)] = key
        self._mark_used(key, policy)
        return key

    def get(self, key: str, *, in_use: bool = True) -> Policy:
        """Return a stored policy.

        Args:
            key: What `keep` returned.
            in_use: Whether the policy is about to act. If not, it pushes no other out of memory.
        """
        policy = self._in_memory.get(key)
        if policy is None:
            self.fingerprint(key)  # so that it is known even if the file becomes unreadable
            policy = self._in_memory.setdefault(key, self._build(key))
            self._keys_by_id[id(policy)] = key
        if in_use:
            self._mark_used(key, policy)
        return policy

    def is_in_memory(self, key: str) -> bool:
        """Return whether `get` can answer without reading the record."""
        return key in self._in_memory

    def fingerprint(self, key: str) -> str:
        """Return a stored policy's fingerprint, which needs none of the user's classes."""
        if key not in self._fingerprints:
            self._fingerprints[key] = self._read_fingerprint(key)
        return self._fingerprints[key]

    def keys_with(self, fingerprint: str) -> set[str]:
        """Return the keys of the stored policies that have a fingerprint."""
        found = self.documents.keys_holding(fingerprint, prefix=_FINGERPRINTS)
        keys = {document.removeprefix(_FINGERPRINTS) for document in found}
        if _FORMAT_1_KEY.fullmatch(fingerprint) and self.documents.has(fingerprint):
            keys.add(fingerprint)
        return keys

    def state_of(self, key: str) -> dict[str, Any]:
        """Return a policy's stored form, for a portable file."""
        if key in self._pinned and not self.documents.has(key):  # as in a record in memory
            return self._pinned[key].to_state()
        return self.documents.get(key)

    def fingerprint_documents(self, keys: list[str]) -> dict[str, str]:
        """Return the documents that hold these policies' fingerprints, for a portable file."""
        names = [_FINGERPRINTS + key for key in keys]
        return {name: self.documents.get(name) for name in names if self.documents.has(name)}

    def _read_fingerprint(self, key: str) -> str:
        with self.documents.database.transaction(writing=False):
            if self.documents.has(_FINGERPRINTS + key):
                return self.documents.get(_FINGERPRINTS + key)
        return key if _FORMAT_1_KEY.fullmatch(key) else self._build(key).fingerprint

    def _build(self, key: str) -> Policy:
        return storage.from_state(self.documents.get(key), self.custom_objects)

    def _mark_used(self, key: str, policy: Policy) -> None:
        """Make a policy the most recently used, and let the least recently used leave memory."""
        self._recent.pop(key, None)
        self._recent[key] = policy
        for oldest in list(self._recent)[:-_MOST_RECENT]:
            self._recent.pop(oldest, None)
            if oldest in self._pinned and self._has_a_file:
                self._unpin_if_rebuildable(oldest)

    def _unpin_if_rebuildable(self, key: str) -> None:
        with suppress(Exception):  # whatever the cause, the policy then stays
            if self._build(key).fingerprint == self._fingerprints[key]:
                del self._pinned[key]

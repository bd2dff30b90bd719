"""The policies that a record stores, of which only a few stay in memory."""

import re
import uuid
import weakref
from contextlib import suppress
from typing import Any

from safe_rl._types import CustomObjects
from safe_rl.policies import Policy, storage
from safe_rl.storage.database import Database

# Enough for the running policy, a candidate on trial, and two whose last episodes are still ending.
_MOST_RECENT = 4
_FORMAT_1_KEY = re.compile("[0-9a-f]{16}")  # format 1 stores a policy under its fingerprint


class Shelf:
    """Stores policies under keys, and builds them when they are asked for.

    A policy stays in memory while it is among those last used, or while anything else refers to it.
    One that was handed in and cannot be built from the record, such as the user's own class, stays
    for good. A key is never used for two policies, so none of this is upset by a restored file.

    Args:
        database: The record's.
        custom_objects: As in `load_policy`.
    """

    def __init__(self, database: Database, custom_objects: CustomObjects | None) -> None:
        self.database = database
        self._custom_objects = custom_objects or {}
        self._alive: weakref.WeakValueDictionary[str, Policy] = weakref.WeakValueDictionary()
        self._recent: dict[str, Policy] = {}  # the one last used comes last
        self._irreplaceable: dict[str, Policy] = {}  # not yet known to be buildable
        self._keys_by_id: dict[int, str] = {}
        self._fingerprints: dict[str, str] = {}

    def keep(self, policy: Policy) -> str:
        """Store a policy, inside a transaction, and return the key for entries to name it by."""
        key = self._keys_by_id.get(id(policy), "")
        if self._alive.get(key) is not policy:
            key = f"policy/{uuid.uuid4().hex}"
        if self.database.path is not None and not self.database.has(key):
            self.database.put(key, policy.to_state())
        self._fingerprints[key] = policy.fingerprint
        self.database.put(f"fingerprint/{key}", self._fingerprints[key])
        self._alive[key] = policy
        self._irreplaceable[key] = policy
        self._keys_by_id[id(policy)] = key
        self._mark_used(key, policy)
        return key

    def get(self, key: str, *, in_use: bool = True) -> Policy:
        """Return a stored policy.

        Args:
            key: What `keep` returned.
            in_use: Whether it is about to act. If not, it takes no other policy's place in memory.
        """
        policy = self._alive.get(key)
        if policy is None:
            self.fingerprint(key)  # so that it is known even if the file becomes unreadable
            policy = self._alive.setdefault(key, self._build(key))
            self._keys_by_id[id(policy)] = key
        if in_use:
            self._mark_used(key, policy)
        return policy

    def in_memory(self, key: str) -> bool:
        """Return whether `get` can answer without reading the record."""
        return key in self._alive

    def fingerprint(self, key: str) -> str:
        """Return a stored policy's fingerprint, which needs none of the user's classes."""
        if key not in self._fingerprints:
            self._fingerprints[key] = self._stored_fingerprint(key)
        return self._fingerprints[key]

    def keys_with(self, fingerprint: str) -> set[str]:
        """Return the keys of the stored policies that have a fingerprint."""
        documents = self.database.keys_of("fingerprint/", fingerprint)
        keys = {document.removeprefix("fingerprint/") for document in documents}
        if _FORMAT_1_KEY.fullmatch(fingerprint) and self.database.has(fingerprint):
            keys.add(fingerprint)
        return keys

    def stored(self, key: str) -> dict[str, Any]:
        """Return a policy's stored form, for a portable file."""
        if key in self._irreplaceable and not self.database.has(key):  # a record in memory
            return self._irreplaceable[key].to_state()
        return self.database.get(key)

    def _stored_fingerprint(self, key: str) -> str:
        with self.database.transaction(writing=False):
            if self.database.has(f"fingerprint/{key}"):
                return self.database.get(f"fingerprint/{key}")
        return key if _FORMAT_1_KEY.fullmatch(key) else self._build(key).fingerprint

    def _build(self, key: str) -> Policy:
        return storage.from_state(self.database.get(key), self._custom_objects)

    def _mark_used(self, key: str, policy: Policy) -> None:
        self._recent.pop(key, None)
        self._recent[key] = policy
        for oldest in list(self._recent)[:-_MOST_RECENT]:
            self._recent.pop(oldest, None)
            if oldest in self._irreplaceable and self.database.path is not None:
                self._let_go_if_buildable(oldest)

    def _let_go_if_buildable(self, key: str) -> None:
        with suppress(Exception):  # whatever the cause, the policy then stays
            if self._build(key).fingerprint == self._fingerprints[key]:
                del self._irreplaceable[key]

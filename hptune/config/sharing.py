"""A study as other people see it: with every `${VAR}` unexpanded, and a variable in place of each typed credential."""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from hptune.config.credentials import find_credentials, replace_credentials
from hptune.config.document import VARIABLE, map_leaves, typed_value
from hptune.config.schema import command_words
from hptune.config.secrets import Secrets, substituted, swapped
from hptune.core.metrics import as_list

if TYPE_CHECKING:
    from hptune.storage.catalog import StudyRecord

DIGEST = "salted digest "
"""Begins an identity's entry that stands for the values of variables."""


def with_variables(written: Any, other: Any) -> Iterator[tuple[str, Any]]:
    """Each written text that has a variable, with what stands in its place in `other`."""
    if isinstance(written, Mapping) and isinstance(other, Mapping):
        for key, child in written.items():
            yield from with_variables(child, other.get(str(key)))
    elif isinstance(written, list | tuple) and isinstance(other, list):
        for pair in zip(written, other, strict=False):
            yield from with_variables(*pair)
    elif isinstance(written, str) and VARIABLE.search(written) and other is not None:
        yield written, other


def _values_read(written: Any, stored: Any) -> Iterator[tuple[str, str]]:
    """Each variable's name, and what took its place."""
    for text, value in with_variables(written, stored):
        parts = VARIABLE.split(text)
        pattern = r"(\$\{[^}]*\}|.*?)".join(map(re.escape, parts[::3]))
        if match := re.fullmatch(pattern, value if isinstance(value, str) else json.dumps(value), re.S):
            yield from zip(parts[1::3], match.groups(), strict=True)


class Shared:
    """Needs none of the study's variables to be set. `as_run` has those expanded whose values were stored."""

    def __init__(
        self, written: Mapping[str, Any], as_run: Mapping[str, Any], identity: Mapping[str, Any] | None = None
    ) -> None:
        self._as_run, self._read = as_run.get("params") or {}, dict(_values_read(written, as_run))
        # Trials may quote values that by now only the study's identity holds.
        entries = {f"params.{name}": value for name, value in (written.get("params") or {}).items()}
        earlier = _values_read(entries | {"command": command_words(written.get("command"))}, identity)
        stored = {name: text for name, text in (*earlier, *self._read.items()) if not text.startswith(("${", DIGEST))}
        self._secrets = Secrets.of_values(written, {**os.environ, **stored})
        self._names = find_credentials(substituted(written, {}))
        self.values: dict[str, Any] = self._without_credentials(map_leaves(written, self._without_unused_defaults))

    @classmethod
    def of(cls, study: "StudyRecord") -> "Shared":
        return cls(study.definition.values, study.definition.as_run, study.identity)

    def _without_unused_defaults(self, leaf: Any) -> Any:
        """A default that the study did not run with would train another model, unnoticed."""

        def write(match: re.Match[str]) -> str:
            name, default = match[1], match[2] or ""
            was_used = typed_value(self._read.get(name, "")) in (match[0], typed_value(default))
            is_secret = default in self._names or find_credentials(default, name)
            return match[0] if was_used and not is_secret else f"${{{name}}}"

        return VARIABLE.sub(write, leaf) if isinstance(leaf, str) else leaf

    def _without_credentials(self, value: Any, key: str = "") -> Any:
        return replace_credentials(value, lambda name, text: f"${{{self._names.get(text, name)}}}", key)

    def settings(self, settings: Mapping[str, Any], searched: Collection[str]) -> dict[str, Any]:
        return {name: self._setting(name, value, name in searched) for name, value in settings.items()}

    def _setting(self, name: str, value: Any, searched: bool) -> Any:
        written = (self.values.get("params") or {}).get(name)
        if not VARIABLE.search(str(written)):
            return self._without_credentials(value, name)
        if isinstance(written, Mapping) and "value" in written and not searched:
            return written["value"]
        if not (searched or any(isinstance(entry, Mapping) for entry in as_list(written))):
            return written
        # A searched number that happens to equal a bound was not read from its variable.
        pairs = with_variables(written, self._as_run.get(name))
        return self.scrub(swapped(value, {ran: text for text, ran in pairs if isinstance(ran, str) or not searched}))

    def scrub(self, value: Any) -> Any:
        """For sentences, such as the reason why a trial failed."""
        return self._secrets.scrub(value)

"""Makes the Hub client's waits known to the user, and keeps screening from sitting them out."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from huggingface_hub import constants
from huggingface_hub.errors import OfflineModeIsEnabled

_WAIT = re.compile(r"(?:Waiting|Retrying in) ([\d.]+)s")
_SCREENING_PATIENCE_SECONDS = 10.0
_OFFLINE_SECONDS = 300.0
"""The window of the Hub's rate limits."""


class HubWaits:
    """The client retries by itself, for as long as the Hub asks. Only its log tells when it is about to sleep."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self.trouble = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else "the Hub cannot be reached"
        """Why a model could not be downloaded."""
        self._first_wait: float | None = None
        self._offline_since: float | None = None

    @contextmanager
    def watching(self, notify: Callable[[str], None], is_screening: bool) -> Iterator[None]:
        """Screening has other candidates, so it goes on with the cached ones. All other work needs its model."""
        if self._offline_since and self._clock() - self._offline_since > _OFFLINE_SECONDS:
            constants.HF_HUB_OFFLINE, self._offline_since = False, None
        self._notify, self._is_screening, self._first_wait = notify, is_screening, None
        logger = logging.getLogger("huggingface_hub.utils._http")
        logger.setLevel(logging.WARNING)
        logger.addFilter(self._read)
        try:
            yield
        finally:
            logger.removeFilter(self._read)

    def _read(self, record: logging.LogRecord) -> bool:
        text, now = record.getMessage(), self._clock()
        if "thrown while requesting" in text:
            is_limited = text.startswith("HTTP Error 429")
            self.trouble = "the Hub is rate-limiting this machine" if is_limited else "the Hub cannot be reached"
        elif wait := _WAIT.search(text):
            seconds, self._first_wait = float(wait[1]), self._first_wait or now
            if self._is_screening and now + seconds - self._first_wait > _SCREENING_PATIENCE_SECONDS:
                self._notify(f"Screening goes on with the cached models, because {self.trouble}.")
                # The libraries answer this error by reading from the cache.
                constants.HF_HUB_OFFLINE, self._offline_since = True, now
                raise OfflineModeIsEnabled(self.trouble)
            self._notify(f"Waiting {seconds:g} s, because {self.trouble}.")
        return False


HUB_WAITS = HubWaits()
"""One for the process, as the client's offline mode is."""

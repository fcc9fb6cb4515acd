"""Search a rule's regex within a limit on time."""

import math
import re
import time
from typing import Any

from ai_quant.base.fields import shown
from ai_quant.errors import RecipeError

SEARCH_SECONDS = 1.0  # of CPU time, for one op
TOTAL_SECONDS = 10.0  # for all ops
MAX_REPEATS = 100_000  # the product of all counts such as {3}
_ESCAPE = re.compile(r"\\.", re.DOTALL)
_PLAIN = re.compile(r"(?:[\w/;:#@ ^$-]|\.\*?|\\\W)*")  # no choice, and no repeat that makes a letter optional
_WORD = re.compile(r"[\w/;:#@ -]+")
_COUNT = re.compile(r"\{(\d{1,10})")


class Pattern:
    """A compiled regex that raises a `RecipeError` where a search would run on and on."""

    def __init__(self, text: str, where: str) -> None:
        self._where = f"{where}, regex: {shown(text)}"
        self._spent = 0.0
        try:
            self._compiled: Any = re.compile(text)
        except (re.error, RecursionError, OverflowError) as cause:
            fix = 'to match everything write ".*"' if text[:1] == "*" else "put a backslash before a literal ( [ or *"
            raise RecipeError(f"{self._where} is not a valid regex ({cause}); {fix}") from None
        # Text that every match holds.
        self.needle: str = max(_WORD.findall(text), key=len, default="") if _PLAIN.fullmatch(text) else ""
        # Without repeats and with at most one group, a search cannot backtrack far, and needs no limit.
        bare = _ESCAPE.sub("x", text).replace("(?:", "(").removesuffix(".*")
        self._is_linear = bare.count("(") <= 1 and not re.search("[*+?{]", bare)
        if not self._is_linear:
            import regex  # as `re`, but a search can be given a time limit

            try:
                if math.prod(int(count) or 1 for count in _COUNT.findall(bare)) > MAX_REPEATS:
                    raise self._too_slow()
                self._compiled = regex.compile(text)
            except (regex.error, RecursionError):
                raise self._too_slow() from None

    def is_in(self, scope: str) -> bool:
        """Return whether the regex matches anywhere in `scope`."""
        if self._is_linear:
            return self._compiled.search(scope) is not None
        start = time.thread_time()
        try:
            is_found = self._compiled.search(scope, timeout=SEARCH_SECONDS) is not None
        except TimeoutError:
            raise self._too_slow() from None
        self._spent += time.thread_time() - start
        if self._spent > TOTAL_SECONDS:
            raise self._too_slow()
        return is_found

    def _too_slow(self) -> RecipeError:
        return RecipeError(
            f"{self._where} would take too long to search; avoid a repeat inside a repeat, such as (a+)+"
        )

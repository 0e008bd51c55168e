"""Counts the images in the forward and backward passes of this process.

Unlike seconds, these counts do not depend on the machine.
"""

import math
from collections import Counter
from contextlib import AbstractContextManager
from contextvars import ContextVar

from robvib.utils.errors import QueryLimitReached

PASS_COUNTS = Counter[str]()
# Followed by a precision such as "bfloat16", it is the key of the backward passes in it.
BACKWARD_PRECISION_PREFIX = "backward in "
# The key of the images that deployed functions received. A search also counts them as "forward".
QUERIES = "queries"
# "seconds", and the image counts under the keys of `PASS_COUNTS`.
ResourceUsage = Counter[str]
_max_query_count = ContextVar[float]("max_query_count", default=math.inf)


def get_pass_count(usage: ResourceUsage = PASS_COUNTS) -> int:
    return usage["forward"] + usage["backward"]


def limit_queries(query_count: float) -> AbstractContextManager[object]:
    """Return a context in which `check_query_limit` allows `query_count` more queries."""
    return _max_query_count.set(PASS_COUNTS[QUERIES] + query_count)


def check_query_limit(query_count: int) -> None:
    """Raise `QueryLimitReached` unless `query_count` more queries are allowed."""
    if PASS_COUNTS[QUERIES] + query_count > _max_query_count.get():
        raise QueryLimitReached

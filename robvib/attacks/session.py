"""Lets the caller of an attack observe robvib's own searches, interrupt them and resume them."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from robvib.attacks.scheduling.journal import Journal
from robvib.utils.errors import QueryLimitReached
from robvib.utils.passes import PASS_COUNTS, QUERIES, limit_queries
from robvib.utils.stopping import defer_stop


class SearchProgress(NamedTuple):
    """The best result so far of a search on N images."""

    images: Tensor
    """(N, C, H, W): each image's best candidate, or the image itself."""
    distances: Tensor
    """(N,): a bound on the distance of each adversarial example; infinite without one."""
    searched_count: int
    """The number of leading images that have had their first short search."""
    eps: float
    """The eps that is being searched; infinite for a minimum-norm search."""
    expected_pass_count: int
    """The model passes that the search at this eps is expected to need in all."""
    slow_reason: str = ""
    """Why this model needs many more passes than an ordinary one, if it does."""


class SearchSession(Journal):
    """A context in which one call of `Attack.sweep` reports its progress and can be resumed.

    `test_size` is the number of images in the whole test set, of which the search may get a chunk.
    `saved_state` is an interrupted session's `state_dict`, for the same attack, model, images and
    seed. `on_progress` is called before each batch of steps, and may raise to suspend the search.
    """

    def __init__(
        self,
        test_size: int | None = None,
        saved_state: Mapping[str, Tensor] | None = None,
        on_progress: Callable[[SearchProgress], None] = lambda _: None,
    ) -> None:
        super().__init__(saved_state)
        self.test_size, self._on_progress, self._stack = test_size, on_progress, ExitStack()
        # The search sets this.
        self.get_progress: Callable[[], SearchProgress | None] = lambda: None
        # The search sets this for a deployed function, and each operation reduces it.
        self.remaining_queries = math.inf

    def run_operation(
        self, compute: Callable[[], Sequence[Tensor]], device: torch.device
    ) -> Sequence[Tensor]:
        """Raises `QueryLimitReached` if `compute` needs more than `remaining_queries`."""
        if math.isinf(self.remaining_queries):
            return super().run_operation(compute, device)

        def compute_within_limit() -> list[Tensor]:
            # An aborted operation is stored without outputs, so that a replay aborts there too.
            outputs, start_count = list[Tensor](), PASS_COUNTS[QUERIES]
            with suppress(QueryLimitReached), limit_queries(self.remaining_queries):
                outputs += compute()
            return [*outputs, torch.tensor(PASS_COUNTS[QUERIES] - start_count)]

        *outputs, query_count = super().run_operation(compute_within_limit, device)
        self.remaining_queries -= int(query_count)
        if not outputs:
            raise QueryLimitReached
        return outputs

    def __enter__(self) -> Self:
        self._stack.enter_context(_current_session.set(self))
        # The journal is consistent at each model pass, but not between any two statements.
        self._stack.enter_context(defer_stop("until_check"))
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    @property
    def progress(self) -> SearchProgress | None:
        """After a stop, this includes the adversarial examples of the unfinished batch."""
        return None if self.is_replaying else self.get_progress()

    def report_progress(self) -> None:
        if progress := self.progress:
            self._on_progress(progress)


_current_session = ContextVar[SearchSession | None]("search_session", default=None)


def get_session() -> SearchSession:
    """Return the innermost open session, or else a new one that nobody observes."""
    return _current_session.get() or SearchSession()

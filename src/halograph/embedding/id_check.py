"""Finding a table's bad ids on its card, without making the host wait for the answer."""

from collections.abc import Callable

import torch
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.cluster.worker import current_worker
from halograph.embedding.route import ID_RULE, StepCount
from halograph.embedding.unique import NO_ID
from halograph.kernels.ops.ids import checked_ids


class IdCheck:
    """A bad id halts all steps, until the host has seen it and raised."""

    @torch.inference_mode(False)
    def __init__(self, total: int, device: torch.device) -> None:
        self._total = total
        self._halted = torch.zeros(1, dtype=torch.bool, device=device)
        self._culprit = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=True)
        # For each optimizer, by the id of its count: that, and how many of its steps were halted.
        self._skipped: dict[int, tuple[StepCount, Tensor]] = {}
        current_worker().last_checks.append(lambda: self.check(wait=True))

    def checked(self, ids: Tensor, padded: bool) -> Tensor:
        """A copy, with NO_ID for the bad ones."""
        return checked_ids(ids, NO_ID if padded else 0, self._total, self._halted, self._culprit)

    def to_update(self, rows: Tensor, count: StepCount) -> Tensor:
        """The `rows` of a step that is in `count`, or only padding if it is halted."""
        if id(count) not in self._skipped:
            self._skipped[id(count)] = count, rows.new_zeros(1)
        self._skipped[id(count)][1].add_(self._halted)
        return rows.masked_fill(self._halted, NO_ID)

    def check(self, *, wait: bool, forget: Callable[[], None] = lambda: None) -> None:
        """`forget` is called before it raises."""
        if wait or self._culprit.item():  # 0 is never out of range.
            torch.cuda.synchronize(self._halted.device)
        if not (culprit := self._culprit.item()):
            return
        for count, skipped in self._skipped.values():
            count["step"] -= int(skipped)
            skipped.zero_()
        self._culprit.zero_()
        self._halted.zero_()
        forget()
        raise HalographError(
            f"{ID_RULE} from 0 to {self._total - 1:,}, but got {culprit} in this call or an "
            "earlier one. No step has changed the table since."
        )

"""A plan made ready to run: its three local matrices on the device, and its exchange."""

from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from halograph.cluster import group
from halograph.kernels.csr import Csr
from halograph.partition.plan import UNIT, Pattern, make_plan
from halograph.sharded.exchange import Exchange


@dataclass(frozen=True)
class Stages:
    """y = local @ x + remote @ exchange(send @ x), as `partition.plan` explains."""

    send: Csr
    local: Csr
    remote: Csr
    exchange: Exchange

    @property
    def is_local(self) -> bool:
        return len(self.exchange.send_counts) <= 1

    @cached_property
    def transposed(self) -> "Stages":
        matrices = (self.remote.transposed, self.local.transposed, self.send.transposed)
        return Stages(*matrices, self.exchange.transposed)


class DevicePlan:
    """Collective: plan this worker's rows `own` [own rows, all columns] of a sparse matrix."""

    @torch.inference_mode(False)
    def __init__(self, own: Pattern, column_owner: np.ndarray) -> None:
        rank, device = group.rank(), group.device()
        plan = make_plan(own, column_owner, rank, group.num_workers())
        own_columns = np.flatnonzero(column_owner == rank)

        send, ask, self._ask_entries = deliver(plan.requests, plan.counts)
        wanted = np.searchsorted(own_columns, send.columns)
        self.stages = Stages(
            send=Csr(send.indptr, wanted, len(own_columns), device),
            local=Csr(*plan.local, len(own_columns), device),
            remote=Csr(*plan.remote, sum(plan.counts), device),
            exchange=ask.transposed,
        )
        self.num_entries = len(own.columns)
        self._remote_entries = group.to_device(plan.remote_entries)
        self._request_entries = group.to_device(plan.request_entries)

    def split_values(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Collective: from the values [entries] of `own`, those of send, local and remote."""
        if self.stages.is_local:
            return values[:0], values, values[:0]
        padded = torch.cat([values, values.new_ones(1)])  # So that UNIT, as an index, finds a one.
        send = self._ask_entries(padded[self._request_entries])
        return send, values[self._local_entries], padded[self._remote_entries]

    @cached_property
    @torch.inference_mode(False)
    def _local_entries(self) -> Tensor:
        cut = torch.cat([self._remote_entries, self._request_entries])
        is_local = torch.ones(self.num_entries, dtype=torch.bool, device=cut.device)
        is_local[cut[cut != UNIT]] = False
        return is_local.nonzero().flatten()


class LocalPlan(DevicePlan):
    """For a matrix whose columns are all at hand."""

    def __init__(self, csr: Csr) -> None:
        self.stages = Stages(_nothing(csr.device), csr, _nothing(csr.device), Exchange([], []))


def deliver(requests: Pattern, counts: list[int]) -> tuple[Pattern, Exchange, Exchange]:
    """Collective: hand each worker its `counts` rows of `requests`. Returns the rows that this
    worker got, and the exchanges that brought those and their entries."""
    ask = Exchange.sending(counts)
    ask_entries = Exchange.sending(np.diff(requests.indptr[[0, *accumulate(counts)]]).tolist())
    indptr = np.concatenate([[0], np.cumsum(ask.of_array(np.diff(requests.indptr)))])
    return Pattern(indptr, ask_entries.of_array(requests.columns)), ask, ask_entries


@cache
@torch.inference_mode(False)
def _nothing(device: torch.device) -> Csr:
    return Csr(np.zeros(1), np.zeros(0), 0, device)

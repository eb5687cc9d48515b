"""This process's connections to the other workers. `connection` opens them."""

from dataclasses import dataclass

import torch.distributed as dist

from halograph.cluster.rings import Rings


@dataclass
class Transports:
    """They outlive a launch: under torchrun, new groups would meet the last ones' stale keys."""

    gloo: dist.ProcessGroup | None = None  # For tensors in host memory. None is the default group.
    nccl: dist.ProcessGroup | None = None  # Without it, a GPU's tensors travel through the host.
    rings: Rings | None = None  # To this machine's workers, for an all-to-all in host memory.

    def abort_nccl(self) -> None:
        """Leave its group alone. Closing it is collective, and would wait for the other workers."""
        nccl, self.nccl = self.nccl, None
        if nccl is not None:
            dist.distributed_c10d._abort_process_group(nccl)

    def close_rings(self) -> None:
        """Unlike the groups, they serve one launch."""
        if self.rings is not None:
            self.rings.close()
        self.rings = None

    def close(self) -> None:
        self.close_rings()
        self.gloo = self.nccl = None
        if dist.is_initialized():
            dist.destroy_process_group()

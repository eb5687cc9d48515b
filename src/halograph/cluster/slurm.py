"""What `srun` tells a task, as the variables that torch.distributed reads."""

import os
import re

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # A batch script and an interactive shell are steps too.


def variables() -> dict[str, str]:
    """Empty unless this process is one of several tasks of a step."""
    given = os.environ
    step, tasks = given.get("SLURM_STEP_ID", ""), given.get("SLURM_STEP_NUM_TASKS", "1")
    if not step.isdecimal() or int(step) >= _FIRST_SPECIAL_STEP or int(tasks) < 2:
        return {}
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", given["SLURM_STEP_TASKS_PER_NODE"])  # 2(x3),1
    per_node = [count for count, repeats in counts for _ in range(int(repeats or 1))]
    first = re.match(r"(?:[^,\[]|\[[^\]]*\])*", given["SLURM_STEP_NODELIST"])  # a[01-03,07],b
    assert first is not None
    host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", first[0]) if len(per_node) > 1 else "127.0.0.1"
    port = 15_000 + (int(given["SLURM_JOB_ID"]) * 101 + int(step)) % 15_000
    return {
        "RANK": given["SLURM_PROCID"],
        "WORLD_SIZE": tasks,
        "LOCAL_RANK": given["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": per_node[int(given["SLURM_NODEID"])],
        "MASTER_ADDR": given.get("MASTER_ADDR", host),
        "MASTER_PORT": given.get("MASTER_PORT", str(port)),
    }

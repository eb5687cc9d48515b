"""Runs an unchanged script on the workers of Ray Train, as torchrun would.

python -m halograph.ray --workers 4 [--gpus] (script.py | -m module) [arguments]
"""

import argparse
import os
import runpy
import sys
from pathlib import Path

from halograph.base.errors import require_extra


def main() -> None:
    parser = argparse.ArgumentParser("python -m halograph.ray", description=__doc__)
    parser.add_argument("--workers", type=int, required=True, help="on all machines")
    parser.add_argument("--threads", type=int, default=1, help="the cores of each worker")
    parser.add_argument("--gpus", action="store_true", help="give each worker a GPU")
    parser.add_argument("--restarts", type=int, default=0, help="after a failure")
    parser.add_argument("--storage", help="a shared folder for Ray's own records")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    try:
        require_extra("ray")
    except ModuleNotFoundError as error:
        sys.exit(f"Error: {error}")
    from ray import train
    from ray.train.torch import TorchTrainer

    folder = Path.cwd()

    def work() -> None:
        os.chdir(folder)
        os.environ["OMP_NUM_THREADS"] = str(given.threads)
        sys.argv = [given.program, *given.arguments]
        sys.path.insert(0, str(folder if given.is_module else (folder / given.program).parent))
        try:
            (runpy.run_module if given.is_module else runpy.run_path)(
                given.program, run_name="__main__"
            )
        except SystemExit as ending:
            if ending.code:
                raise RuntimeError(ending.code) from None

    resources = {"CPU": given.threads, "GPU": int(given.gpus)}
    trainer = TorchTrainer(
        work,
        scaling_config=train.ScalingConfig(
            num_workers=given.workers, use_gpu=given.gpus, resources_per_worker=resources
        ),
        run_config=train.RunConfig(
            storage_path=given.storage and str(Path(given.storage).resolve()),
            failure_config=train.FailureConfig(max_failures=given.restarts),
        ),
    )
    try:
        trainer.fit()
    except RuntimeError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()

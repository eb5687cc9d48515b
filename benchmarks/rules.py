"""How a race is run."""

from dataclasses import dataclass, field

GPU_TURN_SECONDS = 0.05  # Thousands of times the cost of a launch or of a synchronisation.


@dataclass(frozen=True)
class Rules:
    rounds: int
    warmup: int
    timeout: float
    pythons: dict[str, str] = field(default_factory=dict)  # Each peer's interpreter.
    device: str = "cpu"
    turn_seconds: float = 0  # A turn repeats its step for about so long. At 0, it is one step.
    # Keep the processes from graph to graph, and let them prepare at the same time. The times of
    # preparation and the peaks of host memory then mean little.
    hurry: bool = False

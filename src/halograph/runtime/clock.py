"""Time as the device sees it. A GPU runs behind the host, so its time is read from events."""

import time

import torch

Moment = float | torch.cuda.Event


def now(device: torch.device) -> Moment:
    """The moment when all work queued so far is done. Taking it does not wait."""
    if device.type == "cpu" or torch.cuda.is_current_stream_capturing():  # A graph has no times.
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


def has_passed(moment: Moment) -> bool:
    return isinstance(moment, float) or moment.query()


def seconds(start: Moment, stop: Moment) -> float:
    """Waits until `stop` has passed."""
    if not isinstance(stop, float):
        stop.synchronize()
    return seconds_past(start, stop)


def seconds_past(start: Moment, stop: Moment) -> float:
    """For a `stop` that has passed."""
    if isinstance(start, float) and isinstance(stop, float):
        return stop - start
    assert isinstance(start, torch.cuda.Event)
    assert isinstance(stop, torch.cuda.Event)
    return start.elapsed_time(stop) / 1000

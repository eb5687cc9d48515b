"""What a training run would take, worked out in one process: `halograph plan`."""

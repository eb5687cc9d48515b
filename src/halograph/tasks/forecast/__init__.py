"""What a training run would take, worked out from its probes: `halograph plan`."""

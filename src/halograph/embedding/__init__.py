"""Tables of trainable rows, spread over the workers."""

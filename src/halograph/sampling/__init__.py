"""Mini-batches: drawing them from a store, here or on other machines, and loading them."""

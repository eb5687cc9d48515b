"""`save` and `load`: models, tables and optimizers, on any number of workers."""

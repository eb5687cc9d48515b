"""The run folder: its settings, its staging, its checkpoints, its summary and its exports."""

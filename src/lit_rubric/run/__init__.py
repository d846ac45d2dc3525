"""What surrounds training: the folder, checkpoints, the dashboard and the console."""

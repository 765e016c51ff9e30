"""What the `jdsim` command does. `cli.py` holds only its flags."""

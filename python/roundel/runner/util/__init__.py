"""What Horovod keeps under `horovod.runner.util`."""

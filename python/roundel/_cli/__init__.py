"""The `roundel` and `horovodrun` commands."""

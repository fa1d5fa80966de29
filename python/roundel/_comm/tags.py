"""The tags of Roundel's own messages between two ranks. Those of torch's `send` and `recv` have 32 bits."""

ROLL_CALL = 1 << 32
STORE_ENTRY = ROLL_CALL + 1
NCCL_IDENTITY = ROLL_CALL + 2

"""Training in several processes: communication, and the DDP and FSDP strategies."""

"""What FSDP2, ZeRO, DeepSpeed and a single device share: the plan, the handle, and weights that are whole."""

"""What FSDP2, ZeRO and DeepSpeed share: the byte-backed weight, the view of masters, and publishing after a step."""

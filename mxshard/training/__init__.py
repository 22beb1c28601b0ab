"""What FSDP2 and ZeRO share: the selection of weights, the report, and casting with the optimizer step."""

"""Training. `trainer` has the one loop, and `pretrain`, `sft` and `grpo` each give it a stage."""

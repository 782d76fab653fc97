"""Commands that look into a model, a run or the machine: check, doctor, inspect, plan, profile."""

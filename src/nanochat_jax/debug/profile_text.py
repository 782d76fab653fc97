"""A profile, for reading."""

from typing import Any

from nanochat_jax.runtime.console import aligned, printable

NOTES = {
    "data": "training does this while the devices work",
    "attention": "with its projections",
    "loss": "with the head",
    "communication": "with waiting for the slowest device",
    "other": "embeddings, norms, adding up gradients",
    "idle": "between operations",
}
ADVICE = {
    "arithmetic": "Only fewer FLOPs, a narrower type or more devices would speed it up much.",
    "memory": "Try another --system.micro-batch-rows, or a narrower --system.dtype.",
    "communication": "Try a larger --train.batch-tokens, or fewer --system.devices.",
    "host": "Look at the loader and its disk, or raise --train.batch-tokens.",
}
LONGEST_SHAPE = 32


def describe(found: dict[str, Any]) -> str:
    step, parts, limits = found["step_seconds"], found["parts"], found["ceilings"]
    total = sum(parts.values())

    def timed(seconds: float) -> list[str]:
        return [f"{seconds * 1e3:,.1f}", f"{seconds / total:.0%}"]

    def against(amount: float, unit: str, ceiling: float) -> str:
        rate = amount / step
        return (
            f"{amount / 1e9:,.2f} {unit} a step, {rate / 1e9:,.1f} a second: "
            f"{rate / ceiling:.0%} of the {ceiling / 1e9:,.1f} measured"
        )

    split = [["part", "ms", "share", ""]]
    split += [[part, *timed(seconds), NOTES.get(part, "")] for part, seconds in parts.items()]
    split += [["all", *timed(total), f"{total / step:.0%} of a step that isn't traced"]]
    once = (found["compiler_flops"] or 0) / 1e9, (found["compiler_bytes"] or 0) / 1e9
    costs = [
        ["Products", against(found["flops"], "GFLOP", limits["flops_per_second"])],
        ["", f"the model's own count is {found['model_flops'] / 1e9:,.2f}"],
        ["Traffic", against(found["bytes"], "GB", limits["bytes_per_second"])],
        [
            "Compiler",
            "{:,.2f} GFLOP and {:,.2f} GB a device, with each loop counted once".format(*once),
        ],
        ["Peak memory", f"{found['peak_bytes'] / 1e6:,.0f} MB a device"],
    ]
    bounds = ", ".join(
        f"{k} {seconds / total:.0%}" for k, seconds in found["seconds_bound_by"].items()
    )
    operations = [["operation", "result", "calls", "ms", "share", "GFLOP/s", "GB/s"]]
    for one in found["operations"]:
        rates = (
            f"{one[k] / one['seconds'] / 1e9:,.0f}" if one[k] else "" for k in ("flops", "bytes")
        )
        shape = one["shape"][:LONGEST_SHAPE] + "…" * (len(one["shape"]) > LONGEST_SHAPE)
        operations.append([one["name"], shape, f"{one['calls']:,}", *timed(one["seconds"]), *rates])
    sections = [
        f"A step of {found['batch_tokens']:,} tokens takes {step * 1e3:,.1f} ms: "
        f"{found['batch_tokens'] / step:,.0f} tokens/s.",
        aligned(split),
        aligned(costs),
        f"It is bound by {'the ' * (found['bound'] == 'host')}{found['bound']} ({bounds}).\n"
        + ADVICE[found["bound"]],
        aligned(operations) if found["operations"] else "",
        f"Open {found['trace']} in Perfetto." if found["trace"] else "",
        "\n".join(f"Note: {warning}" for warning in found["warnings"]),
    ]
    return printable("\n\n".join(filter(None, sections)))

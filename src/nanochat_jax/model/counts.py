"""Parameter groups, counts and FLOPs, all read off the parameter tree."""

from collections import Counter
from fnmatch import fnmatchcase

from nanochat_jax.config import ModelConfig, require
from nanochat_jax.errors import UserError
from nanochat_jax.model.params import param_shapes

GROUPS = {
    "matrices": ["blocks.*.kernel"],
    "head": ["head.kernel"],
    "embedding": ["embedding.table"],
    "value_tables": ["*.table"],
    "resid_scales": ["resid_scales", "*gain", "*bias"],
    "x0_scales": ["x0_scales"],
    "smear_backout": ["smear_gate.kernel", "smear_scale", "backout_scale"],
}


def group_of(name: str) -> str:
    for group, patterns in GROUPS.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            return group
    raise UserError(
        f"The parameter {name} fits no optimizer group. Make it a Linear inside a block or a "
        f"Table, end its name in gain or bias, or add it to GROUPS in {__name__}."
    )


def parameter_counts(config: ModelConfig) -> Counter[str]:
    """The number of weights in each group, padding included."""
    counts: Counter[str] = Counter()
    for name, shape in param_shapes(config).items():
        require(
            group_of(name) != "matrices" or shape.ndim == 2,
            f"{name} has the shape {shape.shape}, and Muon takes matrices. Split it into Linears.",
        )
        counts[group_of(name)] += shape.size
    return counts


def scaling_parameters(config: ModelConfig) -> int:
    """The weights that nanochat sets the horizon by: the layers' matrices and the head."""
    counts = parameter_counts(config)
    return counts["matrices"] + counts["head"]


def flops_per_token(config: ModelConfig) -> int:
    """Forward and backward: 6 for each weight in a product, and attention over each window."""
    weights = sum(s.size for name, s in param_shapes(config).items() if name.endswith(".kernel"))
    keys = sum(config.window(layer) for layer in range(config.depth))
    return 6 * weights + 12 * config.heads * config.head_dim * keys

"""Reading a compiled program. tests/training/test_gpu_compiler.py reads a GPU's real ones."""

import jax
import jax.numpy as jnp
import pytest

from nanochat_jax.debug import hlo

# A loop of 3 turns gathers beside a kernel. After it, only another collective lies between the
# start and the end of a reduce-scatter.
TEXT = """HloModule made_up

%turn (a: f32[8,4]) -> f32[4,8] {
  %a = f32[8,4]{1,0} parameter(0)
  ROOT %t = f32[4,8]{1,0} transpose(%a), dimensions={1,0}
}

%body (p: bf16[2,4]) -> bf16[2,4] {
  %p = bf16[2,4]{1,0} parameter(0)
  %start = (bf16[2,4]{1,0}, bf16[8,4]{1,0}) all-gather-start(%p), dimensions={0}
  %kernel = f32[4,8]{1,0} fusion(%p), kind=kLoop, calls=%turn
  %done = bf16[8,4]{1,0} all-gather-done(%start)
}

ENTRY %main (x: f32[8,4]) -> f32[2,4] {
  %x = f32[8,4]{1,0} parameter(0)
  %loop = bf16[2,4]{1,0} while(%x), body=%body, backend_config={"known_trip_count":{"n":"3"}}
  %start.1 = ((f32[8,4]{1,0}), f32[2,4]{1,0}) reduce-scatter-start(%x), dimensions={0}
  %view = f32[32]{0} bitcast(%x)
  %sum = (f32[8,4]{1,0}, /*index=1*/f32[32]{0}) all-reduce(%x, %view)
  ROOT %done.1 = f32[2,4]{1,0} reduce-scatter-done(%start.1)
}
"""


def test_collectives_count_each_turn_and_overlap_only_with_computation():
    assert hlo.collectives(hlo.read(TEXT)) == {
        "all-gather": (3, 3 * 64, 3),
        "reduce-scatter": (1, 128, 0),
        "all-reduce": (1, 256, 0),
    }


def test_launches_and_the_large_arrays_that_they_write():
    def names(instructions):
        return [instruction.name for instruction in instructions]

    program = hlo.read(TEXT)
    assert names(hlo.launches(program)) == ["start", "kernel", "start.1", "sum"]
    assert names(hlo.large_arrays(program, "bf16", 32)) == ["start"]
    assert hlo.large_arrays(program, "f32", 33) == []


def test_the_loops_branches_and_products_of_a_real_program():
    def function(x, w):
        x = jax.lax.fori_loop(0, 5, lambda _, x: jnp.tanh(x @ w), x)
        return jax.lax.cond(x.sum() > 0, jnp.sort, jnp.cos, x)

    compiled = jax.jit(function).lower(jnp.ones((3, 7)), jnp.ones((7, 7))).compile()
    program = hlo.read(compiled.as_text())
    counts = [hlo.count(program, opcode) for opcode in ("while", "conditional", "sort", "scatter")]
    assert counts == [1, 1, 1, 0]
    assert [product.flops for product in hlo.products(program)] == [5 * 2 * 3 * 7 * 7]


def test_other_text_is_refused_and_not_read_as_an_empty_program():
    with pytest.raises(ValueError, match="not the text of a compiled program"):
        hlo.read(jax.jit(jnp.cos).lower(1.0).as_text())

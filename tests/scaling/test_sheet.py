"""How `fit` reads a CSV of runs."""

import pytest

from nanochat_jax.config.commands import FitOptions
from nanochat_jax.errors import UserError
from nanochat_jax.scaling.fit.result import fit
from nanochat_jax.scaling.fit.sheet import Sheet
from nanochat_jax.scaling.fit.table import load_table


@pytest.mark.parametrize(
    "text",
    [
        "params,tokens,loss\n1500000,2e9,2.5\n",
        "\ufeff# my runs\n\nParams ; Tokens ; LOSS\r\n1.500.000;2e9;2,5\r\n",
        'params\ttokens\tloss\t\n"1,500,000"\t2B\t2.5\t\n',
        "name,params,tokens,loss\na,1.5e6,2e9,2.5\nTotal,1.5e6,2e9,2.5\n",
        'params,tokens,loss,gpus\n1.5e6,2e9,2.500,"0,1"\n',
        "params,tokens,loss,status\n1.5e6,2e9,2.5,done\n1e6,1e9,7,Running\n",
        "loss,flops,params\n2.5,1.8e16,1.5M",
        "# params,tokens,loss\n1.5e6,2e9,2.5\n",
        "Sweep 3, May, 2024, by me\nparams,tokens,loss\n1.5e6,2e9,2.5\n",
        "Sweep 3 | loss\nparams,tokens,loss\n1.5e6,2e9,2.5\nparams,tokens,loss\n",
        "a (b, c, d, e, f);params;tokens;loss\nx;1.5e6;2e9;2.5\n",
        '"run\nname",params,tokens,loss\n"a" ,1.5e6,2e9,2.5\n',
    ],
)
def test_tables_are_read_as_people_write_them(tmp_path, text):
    (tmp_path / "runs.csv").write_text(text, encoding="utf-8")
    (row,) = load_table(tmp_path / "runs.csv", FitOptions()).rows
    assert (row.params, row.tokens, row.loss) == (1.5e6, 2e9, 2.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("params,tokens,loss\n", "no rows"),
        ("params,tokens,los\n1,2,3\n", "Did you mean los"),
        ("My runs\nparams;tokens;los\n1;2;3\n", "Did you mean los"),
        ("size,tokens,loss\n1,2,3\n", "--params"),
        ("params,loss\n1,2\n", "--tokens or --flops"),
        ("params,tokens,loss\n1,2,3\n1,two,3\n", "line 3, column 'tokens'"),
        ("params,tokens,loss\n1,2,-3\n", "line 2, column 'loss'"),
        ("params,tokens,loss\n1,2,3,4\n", "line 2 has 4 cells"),
        ("params;tokens;loss\n1;2;3,125\n", "decimals or thousands"),
    ],
)
def test_a_bad_table_gets_its_place_and_cure(tmp_path, text, message):
    (tmp_path / "runs.csv").write_text(text)
    with pytest.raises(UserError, match=f"runs.csv.*{message}"):
        fit(tmp_path / "runs.csv")


def test_a_decimal_comma_in_one_column_makes_a_point_in_another_mark_thousands(tmp_path):
    (tmp_path / "a.tsv").write_text("params\tloss\n125.000\t3,21\n350.000\t3,05\n")
    assert Sheet.read(tmp_path / "a.tsv", "loss").numbers("params") == [125_000, 350_000]

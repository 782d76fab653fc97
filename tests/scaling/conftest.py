import json
import os
from pathlib import Path

import pytest
from helpers import write_csv

from nanochat_jax.config.commands import FitOptions
from nanochat_jax.scaling.fit.result import fit


@pytest.fixture
def fitted(tmp_path):
    def run(rows, **options):
        path = write_csv(tmp_path / "runs.csv", rows)
        result = fit(path, FitOptions(**{"bootstrap": 50} | options))
        return json.loads(json.dumps(result, allow_nan=False))

    return run


@pytest.fixture
def published():
    if not (folder := os.environ.get("NANOCHAT_SCALING_TABLES")):
        pytest.skip("NANOCHAT_SCALING_TABLES names no folder of published tables")
    return Path(folder)

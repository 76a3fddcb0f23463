import importlib

import pytest

from fuzz.targets import NAMES


@pytest.mark.parametrize("name", NAMES)
def test_each_fuzz_target_reads_its_seeds(tmp_path, name):
    target = importlib.import_module(f"fuzz.targets.{name}").Target(tmp_path)
    results = [target.run(seed) for seed in target.seeds()]
    assert results and all(result is not None for result in results)
    if name in ("manifest", "table"):
        assert {len(result) for result in results} == {5}, "a reader refused the seed"

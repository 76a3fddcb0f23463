import pytest

import tokenstream as ts
from tests.support.text import texts


@pytest.fixture
def read(tmp_path):
    def read(name, data, **options):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        ts.tokenize(tmp_path / name, tmp_path / "out", tokenizer="bytes", overwrite=True, **options)
        return texts(tmp_path / "out")

    return read

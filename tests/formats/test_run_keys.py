import pytest

import tokenstream as ts


@pytest.mark.parametrize("odd", ["plain", 'q"uo","te', "back\\slash", "ключ", "a,b", "😀"])
@pytest.mark.parametrize("order", [1, 2])
def test_a_batch_names_its_documents_whatever_their_keys_hold(tmp_path, odd, order):
    keys = [f"{odd}{number}" if number % 3 else f"k{number}" for number in range(30)]
    with ts.ShardWriter(tmp_path) as writer:
        for number, key in enumerate(keys):
            writer.write_tokens([number] * 4, key=key)
    for batch in ts.PackedDataset(tmp_path, seq_len=8, batch_size=3, order=order):
        assert batch.sample_keys == [[keys[n] for n in row[::4]] for row in batch["input_ids"]]

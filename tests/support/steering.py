"""Sources in which every token is its own number, and runs that change as they read them."""

import json

import numpy as np

import tokenstream as ts
from tests.support.streams import write

SOURCE_IDS = 1_000_000  # Source n holds the ids from (n + 1) * SOURCE_IDS on.


def numbered(folder, source, tokens, *, first=0, longest=90, **options):
    lengths = np.random.default_rng([source, first]).integers(1, longest, tokens)
    ends = np.cumsum(lengths)
    ids = (source + 1) * SOURCE_IDS + first + np.arange(tokens)
    documents = np.split(ids, ends[ends < tokens])
    return write(folder, {f"d{ids[0]}": ids for ids in documents}, **options)


def rows_of_run(data, rows, *, state=None, strict=False, world_size=1, batch_size=1, **options):
    """The next `rows` rows in stream order, filler left out; then rank 0's loader."""
    loaders = [
        ts.DataLoader(
            ts.PackedDataset(data, batch_size=batch_size, rank=n, world_size=world_size, **options)
        )
        for n in range(world_size)
    ]
    for loader in loaders if state else ():
        load = loader.load_state_dict if strict else loader.continue_from
        load(json.loads(json.dumps(state)))
    found = []
    while len(found) < rows:
        first = loaders[0].rows
        for batches in zip(*loaders, strict=True):
            for i in range(world_size * batch_size):
                ids = batches[(first + i) % world_size]["input_ids"][i // world_size].numpy()
                if ids.any():
                    found.append(ids)
            if len(found) >= rows:
                break
    assert all(loader.state_dict() == loaders[0].state_dict() for loader in loaders[1:])
    return np.array(found), loaders[0]


def ids_of(source, *runs):
    """That source's tokens in the order of delivery, counted from 0."""
    ids = np.concatenate([rows.reshape(-1) for rows in runs]) - (source + 1) * SOURCE_IDS
    return ids[(ids >= 0) & (ids < SOURCE_IDS)]


def first_repeat(ids):
    """How many tokens come before any comes a second time."""
    is_first = np.zeros(len(ids) + 1, bool)
    is_first[np.unique(ids, return_index=True)[1]] = True
    return int(is_first.argmin())

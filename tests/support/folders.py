"""Tiny data sets, and every state that their folder passes through while a writer works."""

import threading

import tokenstream as ts
from tokenstream.storage import Storage, pending, urls


def write(url, keys, **options):
    with ts.ShardWriter(url, **options) as writer:
        for key in keys:
            writer.write_tokens(list(key.encode()), key=key)
            writer.next_shard()
    return url


def keys_in(url):
    samples = list(ts.SampleDataset(url))
    return [bytes(sample["npz"]["tokens"]).decode() for sample in samples]


def stored(url):
    storage = Storage()
    return {urls.relative(file.url, url): storage.read(file.url) for file in storage.list(url)}


def restore(url, state):
    storage, found = Storage(), stored(url)
    for name in found.keys() - state.keys():
        storage.remove(f"{url}/{name}")
    for name, data in state.items():
        if found.get(name) != data:
            storage.write(f"{url}/{name}", data)


def states_during(work, url, monkeypatch):
    """What a kill would leave at `url` before each change that `work` makes to any storage."""
    states, one_at_a_time = [], threading.RLock()

    def watched(change):
        def run(*args, **options):
            with one_at_a_time:
                if (state := stored(url)) not in states:
                    states.append(state)
                return change(*args, **options)

        return run

    with monkeypatch.context() as patch:
        for name in ("write", "copy", "remove"):
            patch.setattr(Storage, name, watched(getattr(Storage, name)))
        for kind in (pending.LocalFile, pending.SpooledFile):
            patch.setattr(kind, "commit", watched(kind.commit))
        work()
    return states

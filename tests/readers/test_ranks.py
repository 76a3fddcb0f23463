"""Ranks read one stream, or all of them raise."""

import json
import os
import subprocess
import sys

import pytest

from tests.catalog.test_growing import LOOPBACK
from tests.support import ROOT
from tests.support.daemons import free_ports
from tests.support.layouts import add_shard
from tests.support.streams import random_documents, write


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """For each case, what each of two real ranks saw."""
    folder = tmp_path_factory.mktemp("ranks")
    write(folder / "copy0", random_documents(40))
    write(folder / "copy1", random_documents(30))
    add_shard(folder / "growing", "a")
    (port,) = free_ports(1)
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.support.differing_ranks", str(rank), folder, str(port)],
            cwd=ROOT,
            env=os.environ
            | {"TOKENSTREAM_CACHE": f"{folder}/cache{rank}", "GLOO_SOCKET_IFNAME": LOOPBACK},
            stdout=subprocess.PIPE,
        )
        for rank in range(2)
    ]
    try:
        first, second = (json.loads(rank.communicate(timeout=200)[0]) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    return {case: (first[case], second[case]) for case in first}


@pytest.mark.parametrize(("case", "named"), [("stale copy", "data: "), ("own seeds", "seed: ")])
def test_ranks_whose_streams_differ_all_raise_and_name_the_difference(seen, case, named):
    for message in seen[case]:
        assert named in message and "on rank 0" in message and "on rank 1" in message


@pytest.mark.parametrize(
    ("case", "shards"),
    [
        ("mended", None),
        ("after a look at other data", None),
        ("after a look at a growing folder", "a"),
        ("refreshed", "ab"),
        ("opened again", "ab"),
        ("opened again together", "abc"),
    ],
)
def test_ranks_agree_whatever_one_of_them_did_alone(seen, case, shards):
    (*first, first_keys), (*second, second_keys) = seen[case]
    assert first == second
    keys = {*first_keys, *second_keys}
    assert keys == (
        {f"{name}{number:04d}" for name in shards for number in range(6)}
        if shards
        else set(random_documents(40))
    )


def test_a_listing_may_be_larger_than_the_store_takes_at_once(seen):
    assert seen["long listing"] == (True, True)

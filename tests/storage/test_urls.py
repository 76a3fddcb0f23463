import pytest

from tokenstream.storage import urls


def test_local_paths_become_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    wanted = tmp_path / "my data"
    for spelling in ("my data/", "~/my data", wanted, f"file://{wanted}", wanted.as_uri()):
        assert urls.normalize(spelling) == str(wanted)


@pytest.mark.parametrize(
    ("base", "joined"),
    [
        ("/", "/a b/c#1.tar"),
        ("/data?", "/data?/a b/c#1.tar"),
        ("r2://bucket", "r2://bucket/a b/c#1.tar"),
        ("https://host/d?sig=a/b", "https://host/d/a%20b/c%231.tar?sig=a/b"),
        ("zip://in::s3://bucket/f.zip", "zip://in/a b/c#1.tar::s3://bucket/f.zip"),
    ],
)
def test_joining_and_splitting_are_inverses(base, joined):
    assert urls.join(base, "a b", "c#1.tar") == joined
    assert urls.name(joined) == "c#1.tar"
    assert urls.relative(joined, base) == "a b/c#1.tar"
    assert urls.parent(urls.parent(joined)) == base


def test_redacting_removes_logins_and_signatures():
    assert urls.redact("https://me:p@ss@host/a.tar?sig=1#x") == "https://host/a.tar"
    assert urls.redact("sftp://me:pass@host/a.tar") == "sftp://host/a.tar"
    assert urls.redact("r2://bucket/a@b/shard-?.tar") == "r2://bucket/a@b/shard-?.tar"


def test_a_query_or_an_ipv6_host_is_no_glob():
    assert not urls.has_glob("https://[::1]:80/a.tar?x=*")
    assert all(map(urls.has_glob, ["r2://b/s-?.tar", "/d/[ab].tar", "https://h/*.tar"]))


def test_braces_expand_unless_unbalanced():
    assert urls.expand_braces("s-{08..10}.tar") == ["s-08.tar", "s-09.tar", "s-10.tar"]
    assert urls.expand_braces("odd{name") == ["odd{name"]


def test_an_empty_url_is_refused():
    with pytest.raises(ValueError, match="empty"):
        urls.normalize("")


@pytest.mark.parametrize(
    "pattern",
    [
        "{0..1000000}",
        "{1500000..-5}",
        "{0..1000}{0..1000}",
        "{a,{0..600000},{0..600000}}",
        "{{0..1500000}}{",
        "{0..1000}}{,{0..1000}",
        "{0..1500000\n}",
        "{a,b}" * 18,
        "{a,b}" * 20,
        "{a..z}" * 5,
        "{" * 2000 + "}" * 2000,
        "{0..9" + "9" * 5000 + "}",
        "{0..999}" + "x" * 2_000_000,
    ],
    ids=lambda pattern: ascii(pattern[:30]),
)
def test_a_pattern_past_the_limits_is_refused(pattern):
    with pytest.raises(ValueError, match="over the limit of"):
        urls.expand_braces(pattern)


def test_only_what_a_pattern_stands_for_counts_against_the_limits():
    assert len(urls.expand_braces("{0..999999999..100000000}{a,{b..c}},{x}")) == 30
    names = [f"shard-{number:040}" for number in range(20_000)]
    assert urls.expand_braces("{" + ",".join(names) + "}") == names

import json
import logging
import subprocess
import sys
import traceback
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote

import fsspec
import pytest

from tests.support.daemons import KEY, SECRET, S3Server
from tests.support.servers import answering, need_program
from tokenstream.errors import ExistsError, NotFoundError, StorageError
from tokenstream.storage import Storage
from tokenstream.storage.filesystems.r2 import R2FileSystem
from tokenstream.storage.s3 import upload
from tokenstream.storage.s3.settings import r2_arguments

PART = 5 * 2**20


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(upload, "PART_SIZE", PART)


def uploads(server, bucket, key):
    found = server.client.list_multipart_uploads(Bucket=bucket[5:], Prefix=key)
    return found.get("Uploads", [])


@pytest.mark.parametrize(
    ("variables", "options", "host"),
    [
        ({"R2_ACCOUNT_ID": "ab12\n"}, {}, "ab12"),
        ({"R2_ACCOUNT_ID": "ab12", "R2_JURISDICTION": "eu"}, {}, "ab12.eu"),
        ({"R2_ACCOUNT_ID": "x"}, {"account_id": "a", "jurisdiction": "fedramp"}, "a.fedramp"),
        ({"R2_ENDPOINT_URL": "https://a.eu.r2.cloudflarestorage.com/bucket"}, {}, "a.eu"),
        ({"R2_ACCOUNT_ID": "a", "AWS_ENDPOINT_URL": "http://127.0.0.1"}, {}, "a"),
        ({"AWS_ENDPOINT_URL": "a.r2.cloudflarestorage.com"}, {}, "a"),
    ],
)
def test_the_endpoint_follows_from_the_settings(variables, options, host, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    arguments = r2_arguments(options)
    assert arguments["endpoint_url"] == f"https://{host}.r2.cloudflarestorage.com"
    assert arguments["client_kwargs"] == {"region_name": "auto"}


def test_missing_settings_are_named():
    with pytest.raises(StorageError, match=r"R2_ACCOUNT_ID or R2_ENDPOINT_URL.*R2_ACCESS_KEY_ID"):
        Storage().read("r2://bucket/key")


def test_half_a_key_pair_names_the_other_half(bucket, monkeypatch):
    monkeypatch.delenv("R2_SECRET_ACCESS_KEY")
    with pytest.raises(StorageError, match="R2_SECRET_ACCESS_KEY is missing"):
        Storage().read(f"{bucket}/key")


def test_missing_keys_are_named_and_no_metadata_service_is_asked(serve, monkeypatch):
    asked = []

    class Recorder(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

        do_PUT = do_HEAD = do_GET

    stand_in = serve(Recorder)
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", stand_in)
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", stand_in)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
    monkeypatch.setenv("TOKENSTREAM_RETRY_SECONDS", "0")
    storage = Storage({"endpoint_url": stand_in})
    for operation in (storage.read, storage.stat):
        with pytest.raises(StorageError, match="R2_ACCESS_KEY_ID and R2_SECRET_ACCESS_KEY"):
            operation("r2://bucket/key")
    assert asked == []


def test_an_aws_profile_can_hold_the_endpoint_and_keys(bucket, s3_server, tmp_path, monkeypatch):
    Storage().write(f"{bucket}/a", b"data")
    for name in s3_server.variables():
        monkeypatch.delenv(name)
    (tmp_path / "config").write_text(
        f"[profile cf]\nendpoint_url = {s3_server.url}\n"
        f"aws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    assert Storage({"profile": "cf"}).read(f"{bucket}/a") == b"data"
    assert Storage({"r2": {"profile": "cf"}, "s3": {"anon": True}}).stat(f"{bucket}/a").size == 4
    with pytest.raises(StorageError, match="typo"):
        Storage({"profile": "typo"}).read(f"{bucket}/a")


def test_reading_with_plain_settings_does_not_wait_for_s3fs(bucket):
    Storage().write(f"{bucket}/a", b"data")
    script = (
        "import sys; from tokenstream.storage import Storage\n"
        "print(Storage().read(sys.argv[1]).decode(), 's3fs' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, f"{bucket}/a"], text=True)
    assert output == "data False\n"


def test_reads_and_writes_both_find_a_region_that_was_not_set(tmp_path, monkeypatch):
    need_program("minio")
    monkeypatch.setenv("MINIO_SITE_REGION", "eu-west-3")
    with S3Server(tmp_path) as server:
        server.client.create_bucket(Bucket="bucket")
        for url in ("r2://bucket/a", "s3://bucket/a"):
            storage = Storage(server.options())
            server.client.put_object(Bucket="bucket", Key="a", Body=b"data")
            assert storage.read_range(url, 1, 3) == b"at"
            storage.write(url, b"more")
            storage.counters.take()
            assert storage.read(url) == b"more"
            assert storage.counters.take()["requests"] == 1
        for first in ("write", "stat", "list"):
            monkeypatch.setenv("R2_TEST_ID", first)  # A new backend, which has learned nothing.
            storage, url = Storage(server.options()), "r2://bucket/a"
            if first == "write":
                storage.write(url, b"first")
            found = storage.list("r2://bucket")[0] if first == "list" else storage.stat(url)
            assert found.size == 5


def test_a_wrong_secret_is_not_taken_for_a_missing_file(bucket, s3_server):
    if not s3_server.is_minio:
        pytest.skip("moto checks no signatures")
    storage = Storage({**s3_server.options(), "secret": "wrong"})
    for url in (f"{bucket}/a", f"s3://{bucket[5:]}/a"):
        for operation in (storage.read, storage.stat):
            with pytest.raises(StorageError, match="SignatureDoesNotMatch") as caught:
                operation(url)
            assert not isinstance(caught.value, NotFoundError)


def test_a_misspelled_option_and_a_missing_bucket_are_named(bucket):
    with pytest.raises(TypeError, match="endpoint"):
        Storage({"endpoint": "x"}).read(f"{bucket}/a")
    with pytest.raises(StorageError, match="NoSuchBucket"):
        Storage().read(f"{bucket}-typo/a")


def test_secrets_reach_no_error_log_or_repr(bucket, s3_proxy, caplog, monkeypatch):
    monkeypatch.setenv("TOKENSTREAM_RETRY_SECONDS", "0.02")
    caplog.set_level(logging.DEBUG, "tokenstream")
    caplog.set_level(logging.DEBUG, "urllib3")
    storage = Storage({"key": KEY, "secret": SECRET})
    signed = f"http://me:{SECRET}@{s3_proxy.url[7:]}/a?X-Amz-Signature={SECRET}"
    shown = [repr(storage)]
    for fault in ("401", "503", "lost"):
        s3_proxy.rule = lambda request, fault=fault: fault
        for url in (f"{bucket}/a", signed):
            with pytest.raises(StorageError) as caught:
                storage.read(url)
            assert caught.value.__context__ is None and caught.value.__cause__ is None
            shown += traceback.format_exception(caught.value)
    text = "".join(shown) + caplog.text
    assert "Trying again" in text
    assert not [word for word in (KEY, SECRET, "Signature") if word in text]


def test_a_bucket_that_may_not_be_listed_still_tells_absence(bucket, s3_proxy):
    Storage().write(f"{bucket}/there", b"data")
    s3_proxy.rule = lambda request: None if request.path.endswith("/there") else "403"
    options = {"endpoint_url": s3_proxy.url, "key": KEY, "secret": SECRET}
    storage, folder = Storage(options), bucket.replace("r2://", "s3://")
    assert storage.read(f"{folder}/there") == b"data"
    assert storage.stat(f"{folder}/absent") is None
    with pytest.raises(NotFoundError, match="403"):
        storage.read(f"{folder}/absent")
    with pytest.raises(StorageError, match="403"):
        storage.list(folder)
    s3_proxy.rule = lambda request: "403" if request.path.endswith("/there") else None
    with pytest.raises(StorageError, match="403"):
        storage.stat(f"{folder}/there")


def test_a_public_bucket_needs_no_keys(bucket, s3_server):
    Storage().write(f"{bucket}/a", b"public")
    rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
    rule["Resource"] = f"arn:aws:s3:::{bucket[5:]}/*"
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    s3_server.client.put_bucket_policy(Bucket=bucket[5:], Policy=policy)
    storage = Storage({"anon": True, "endpoint_url": s3_server.url})
    for folder in (f"s3://{bucket[5:]}", f"{s3_server.url}/{bucket[5:]}"):
        assert storage.read_range(f"{folder}/a", 1, 4) == b"ubl"
        assert storage.stat(f"{folder}/a").size == 6
        assert storage.stat(f"{folder}/absent") is None


def test_uploads_have_equal_parts_through_faults(bucket, s3_proxy, s3_server, small_parts, noise):
    data, storage = noise(14 * 2**20), Storage()
    faults = ["429", "lost", "503", "400 ClientDisconnect"] + ["corrupt"] * s3_server.is_minio
    s3_proxy.fail_next(*faults, when=lambda request: request.method == "PUT")
    with storage.create(f"{bucket}/big") as file:
        for start, end in [(0, 6), (6, 13), (13, 14)]:
            file.write(data[start * 2**20 : end * 2**20])
    assert [*s3_proxy.part_sizes.values()] == [{1: PART, 2: PART, 3: 4 * 2**20}]
    assert not any("checksum" in name.lower() for r in s3_proxy.requests for name in r.headers)
    assert storage.read(f"{bucket}/big") == data


def test_the_proxy_refuses_unequal_parts_as_r2_does(bucket, s3_proxy, noise):
    fs = R2FileSystem(fixed_upload_size=False)
    with pytest.raises(OSError), fs.open(f"{bucket}/big", "wb", block_size=PART) as file:
        for size in (6, 7, 1):
            file.write(noise(size * 2**20))
    assert Storage().stat(f"{bucket}/big") is None


def test_huge_files_get_larger_parts():
    assert upload.part_size(10**9) == upload.PART_SIZE
    assert 10**12 / upload.part_size(10**12) <= 10_000


def test_a_lost_answer_is_not_mistaken_for_another_writer(bucket, s3_proxy, small_parts, noise):
    storage = Storage()
    s3_proxy.fail_next("lost", when=lambda request: request.method == "PUT")
    storage.write(f"{bucket}/marker", b"mine", exclusive=True)
    s3_proxy.fail_next("lost", when=lambda r: r.method == "POST" and "uploadId" in r.query)
    storage.write(f"{bucket}/big", noise(PART + 1))
    assert s3_proxy.injected["lost"] == 2
    assert storage.read(f"{bucket}/big") == noise(PART + 1)


@pytest.mark.parametrize(
    "unknown", [{"if-none-match"}, {"content-md5"}, {"if-none-match", "content-md5"}]
)
def test_a_bucket_that_lacks_a_header_is_written(
    bucket, s3_proxy, small_parts, noise, unknown, monkeypatch
):
    monkeypatch.setattr(upload, "SETTLE_SECONDS", 0)
    storage = Storage()
    s3_proxy.rule = lambda r: (
        "501 NotImplemented" if unknown & {*map(str.lower, r.headers)} else None
    )
    storage.write(f"{bucket}/claim", b"first", exclusive=True)
    with pytest.raises(ExistsError):
        storage.write(f"{bucket}/claim", b"second", exclusive=True)
    storage.write(f"{bucket}/big", noise(PART + 1))
    assert storage.read(f"{bucket}/claim") == b"first"
    assert storage.read(f"{bucket}/big") == noise(PART + 1)
    last_part = {
        k.lower(): v
        for k, v in [r for r in s3_proxy.requests if r.method == "PUT"][-1].headers.items()
    }
    assert ("content-md5" in last_part) == ("content-md5" not in unknown)


def test_without_a_conditional_put_the_later_of_two_claims_wins(
    bucket, s3_proxy, s3_server, monkeypatch
):
    def rival_writes(seconds):
        s3_server.client.put_object(Bucket=bucket[5:], Key="claim", Body=b"rival")

    monkeypatch.setattr(upload, "sleep", rival_writes)
    s3_proxy.rule = lambda r: "501" if "If-None-Match" in r.headers else None
    with pytest.raises(ExistsError):
        Storage().write(f"{bucket}/claim", b"mine", exclusive=True)


def test_a_directory_bucket_is_signed_for_as_s3_express(serve):
    session = (
        b"<CreateSessionResult><Credentials><SessionToken>t</SessionToken><AccessKeyId>a"
        b"</AccessKeyId><SecretAccessKey>s</SecretAccessKey><Expiration>2100-01-01T00:00:00Z"
        b"</Expiration></Credentials></CreateSessionResult>"
    )
    puts = []

    def express(request):
        if "/s3express/" not in unquote(request.headers.get("Authorization", request.path)):
            return 403, {}, b""
        if request.command != "PUT":
            return 200, {}, session if "?session" in request.path else b"data"
        if "Content-MD5" in request.headers:
            return 501, {}, b""
        puts.append(request.path)
        return 200, {}, b""

    url = serve(answering(express, keep_alive=True))
    storage = Storage({"endpoint_url": url, "key": "k", "secret": "s"})
    storage.write("s3://set--usw2-az1--x-s3/a", b"data")
    assert puts == ["/set--usw2-az1--x-s3/a"]
    assert storage.read("s3://set--usw2-az1--x-s3/a") == b"data"


def test_no_parts_are_left_behind(bucket, s3_proxy, s3_server, small_parts, noise):
    storage = Storage()
    s3_proxy.fail_next("403", when=lambda request: request.query.get("partNumber") == "2")
    with pytest.raises(StorageError, match="403"):
        storage.write(f"{bucket}/big", noise(PART + 1))
    assert storage.list(bucket) == uploads(s3_server, bucket, "big") == []
    s3_server.client.create_multipart_upload(Bucket=bucket[5:], Key="big")  # A killed writer's.
    storage.write(f"{bucket}/big", noise(PART + 1))
    assert uploads(s3_server, bucket, "big") == []


def test_a_listing_spans_pages_and_is_never_stale(bucket, s3_server, monkeypatch):
    from tokenstream.storage.s3.client import S3Client

    call = S3Client.call
    monkeypatch.setattr(S3Client, "call", lambda *args, **kwargs: call(*args, MaxKeys=2, **kwargs))
    storage = Storage()
    for count in range(1, 6):
        s3_server.client.put_object(Bucket=bucket[5:], Key=f"set/{count}", Body=b"x")
        assert len(storage.list(f"{bucket}/set")) == count


def test_r2_works_inside_a_chained_url_and_through_fsspec(bucket, tmp_path):
    Storage().write(f"{bucket}/a", b"data")
    storage = Storage({"simplecache": {"cache_storage": str(tmp_path)}})
    assert storage.read(f"simplecache::{bucket}/a") == b"data"
    with fsspec.open(f"{bucket}/a") as file:
        assert file.read() == b"data"


def test_the_fallback_server_serves_too(tmp_path, small_parts, noise):
    with S3Server(tmp_path, moto=True) as server:
        server.client.create_bucket(Bucket="bucket")
        storage = Storage(server.options())
        storage.write("r2://bucket/a", noise(PART + 9))
        assert storage.read_range("r2://bucket/a", PART, PART + 9) == noise(PART + 9)[PART:]


@pytest.mark.parametrize("part", [2 * PART, PART])
def test_a_copy_stays_on_the_server(bucket, noise, monkeypatch, part):
    monkeypatch.setattr(upload, "COPIED_PART_SIZE", part)
    storage, data = Storage(), noise(6 * 2**20)
    storage.write(f"{bucket}/a", data)
    storage.copy(f"{bucket}/a", f"{bucket}/b")
    assert storage.counters.totals().get("bytes_fetched", 0) == 0
    assert storage.stat(f"{bucket}/b").version.endswith("-2") == (part < len(data))
    assert storage.read(f"{bucket}/b") == data

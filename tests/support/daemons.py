"""MinIO, moto and Kubo on loopback, for tests and benchmarks."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests.support import ROOT

INSTALL = "micromamba create -y -p ./.tools -c conda-forge kubo minio-server"
KEY, SECRET = "test-access-key", "test-secret-1c5e0a7d"
_TOOLS = ROOT / ".tools" / "bin"


def find_program(name):
    return shutil.which(name, path=f"{_TOOLS}{os.pathsep}{os.environ.get('PATH', '')}")


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [held.getsockname()[1] for held in sockets]
    for held in sockets:
        held.close()
    return ports


class Daemon:
    """A server that keeps its port and its data when it is stopped and started again."""

    def __init__(self, folder, command, variables, port, probe):
        self.folder, self.url = Path(folder), f"http://127.0.0.1:{port}"
        self.folder.mkdir(parents=True, exist_ok=True)
        self._command, self._port, self._probe = command, port, probe
        self._environment = {**os.environ, **variables}

    def start(self):
        log = self.folder / "server.log"
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                self._command, env=self._environment, stdout=output, stderr=output
            )
        deadline = time.monotonic() + 120
        while not self._is_ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"{self._command[0]} did not start:\n{log.read_text()}")
            time.sleep(0.05)
        return self

    def stop(self):
        self._process.kill()
        self._process.wait()

    def restart(self):
        self.stop()
        self.start()

    def __enter__(self):
        return self.start()

    def __exit__(self, *error):
        self.stop()

    def _is_ready(self):
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=5)
        try:
            connection.request("GET", self._probe)
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()


class S3Server(Daemon):
    """MinIO where it is installed, and moto otherwise."""

    def __init__(self, folder, *, moto=False):
        port, console = free_ports(2)
        minio = None if moto else find_program("minio")
        self.is_minio = minio is not None
        if minio:
            addresses = ["--address", f"127.0.0.1:{port}"]
            addresses += ["--console-address", f"127.0.0.1:{console}"]
            command = [minio, "server", f"{folder}/data", "--certs-dir", f"{folder}/certs"]
            variables = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
            variables |= {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
            super().__init__(folder, command + addresses, variables, port, "/minio/health/cluster")
        else:
            command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
            variables = {"MOTO_ALLOW_NONEXISTENT_REGION": "true"}
            super().__init__(folder, command, variables, port, "/moto-api/")
        self._client = None

    @property
    def client(self):
        """A boto3 client, to look at the server without the code under test."""
        if self._client is None:
            import boto3

            self._client = boto3.Session(KEY, SECRET, region_name="us-east-1").client(
                "s3", endpoint_url=self.url
            )
        return self._client

    def options(self, endpoint=None):
        """As storage_options."""
        return {"endpoint_url": endpoint or self.url, "key": KEY, "secret": SECRET}

    def variables(self, endpoint=None):
        """As environment variables, for r2://."""
        keys = {"R2_ACCESS_KEY_ID": KEY, "R2_SECRET_ACCESS_KEY": SECRET}
        return {"R2_ENDPOINT_URL": endpoint or self.url, **keys}


class Kubo(Daemon):
    """An offline node. `url` is its gateway, and `api` its RPC API."""

    def __init__(self, folder, *, settings=None):
        gateway, api = free_ports(2)
        self._program, self.api = find_program("ipfs"), f"http://127.0.0.1:{api}"
        self.repository = Path(folder) / "repository"
        variables = {"IPFS_PATH": str(self.repository), "IPFS_TELEMETRY": "off"}
        command = [self._program, "daemon", "--offline"]
        super().__init__(folder, command, variables, gateway, "/ipfs/bafkqaaa")
        self.run("init", "--profile", "test")
        config = json.loads((self.repository / "config").read_text())
        config["Addresses"]["Gateway"] = f"/ip4/127.0.0.1/tcp/{gateway}"
        config["Addresses"]["API"] = f"/ip4/127.0.0.1/tcp/{api}"
        config.update(settings or {})
        (self.repository / "config").write_text(json.dumps(config))

    def run(self, *arguments):
        """The output of an `ipfs` command."""
        command = [self._program, *map(str, arguments)]
        return subprocess.check_output(command, env=self._environment, text=True).strip()

"""Real servers on loopback, for tests and benchmarks. Nothing here needs pytest.

    with minio(folder="/dev/shm") as server:
        store = server.store()

Each keeps its data in a new folder within `folder`, by default the system's temporary one.
"""

import base64
import importlib.util
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tests.support.stores import Store, fresh_name

HERE = Path(__file__).resolve().parent
INSTALLED = HERE.parents[1] / ".servers"
BUCKET = "checkpoints"
USER = "testaccount"
SECRET = "made-up-secret-0123456789"
_SFTP_LOGIN = {"username": USER, "password": SECRET, "allow_agent": False, "look_for_keys": False}

# The server ends when its input does, and so with the process that started it, even a killed one.
_TIED_TO_PARENT = 'exec 3<&0; (read -r _ <&3; kill -KILL 0) & exec "$@" </dev/null'


class ServerMissingError(Exception):
    """The server is not installed."""


@dataclass(frozen=True)
class Server:
    kind: str
    endpoint: str
    root_url: str
    storage_options: dict
    folder: Path | None = None
    has_atomic_create: bool = True

    def store(self):
        """A fresh, empty prefix."""
        url = f"{self.root_url}/{fresh_name()}"
        options = dict(self.storage_options)
        return Store(self.kind, url, options, None, self.endpoint, self.has_atomic_create)


def isolate_environment():
    """Keep this process and its children from real credentials and cloud metadata addresses."""
    for name in tuple(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "FSSPEC_", "STORAGE_EMULATOR_")):
            del os.environ[name]
    unproxied = ",".join(filter(None, ("127.0.0.1,localhost", os.environ.get("no_proxy"))))
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        NO_GCE_CHECK="true",
        FETCH_RAW_TOKEN_EXPIRY="false",  # Else gcsfs asks Google about a made-up token.
        AZURE_TOKEN_CREDENTIALS="EnvironmentCredential",
        no_proxy=unproxied,
        NO_PROXY=unproxied,
    )


@contextmanager
def minio(folder=None, certificates=None):
    """With `certificates`, a folder that holds public.crt and private.key, it speaks HTTPS."""
    program = _installed("minio/bin/minio", "MinIO", "micromamba")
    environment = {
        "MINIO_ROOT_USER": USER,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    with _data_folder(folder) as data:
        (data / "drive" / BUCKET).mkdir(parents=True)
        command = [program, "server", data / "drive", "--address", "127.0.0.1:{port}"]
        command += ["--quiet", "--certs-dir", certificates or data / "certs"]
        health_path = None if certificates else "/minio/health/cluster"
        with _serving(command, environment, health_path) as address:
            endpoint = address.replace("http", "https") if certificates else address
            yield _s3_server(endpoint, data / "drive")


def s3_client(place, service="s3"):
    """botocore's client for a Server or a Store, to set it up. For a `with` block."""
    import botocore.session

    login = {"aws_access_key_id": USER, "aws_secret_access_key": SECRET}
    return closing(
        botocore.session.get_session().create_client(
            service, region_name="us-east-1", endpoint_url=place.endpoint, **login
        )
    )


def with_bucket(server, name, *, versioned=False, locked=False):
    """The S3 server, with a new bucket of that name in place of the usual one."""
    with s3_client(server) as s3:
        s3.create_bucket(Bucket=name, **({"ObjectLockEnabledForBucket": True} if locked else {}))
        if versioned:
            s3.put_bucket_versioning(Bucket=name, VersioningConfiguration={"Status": "Enabled"})
        if locked:
            rule = {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}
            lock = {"ObjectLockEnabled": "Enabled", "Rule": rule}
            s3.put_object_lock_configuration(Bucket=name, ObjectLockConfiguration=lock)
    return replace(server, root_url=f"s3://{name}")


def _s3_server(endpoint, folder=None):
    options = {"endpoint_url": endpoint, "key": USER, "secret": SECRET}
    return Server("s3", endpoint, f"s3://{BUCKET}", options, folder)


@contextmanager
def rclone(protocol, certificates=None):
    """A folder served as "s3", "webdav" or "sftp". `certificates` is as for MinIO."""
    program = _installed("rclone/bin/rclone", "rclone", "micromamba")
    with _data_folder(None) as data:
        (data / "drive" / BUCKET).mkdir(parents=True)
        command = [program, "serve", protocol, data / "drive", "--addr", "127.0.0.1:{port}"]
        command += ["--config", os.devnull, "--cache-dir", data / "cache"]
        if protocol == "s3":
            command += ["--auth-key", f"{USER},{SECRET}"]
        else:
            command += ["--user", USER, "--pass", SECRET]
        if certificates:
            command += ["--cert", certificates / "public.crt"]
            command += ["--key", certificates / "private.key"]
        with _serving(command) as address:
            endpoint = address.replace("http", "https") if certificates else address
            if protocol == "s3":
                server = _s3_server(endpoint, data / "drive")
            elif protocol == "sftp":
                server = Server("sftp", endpoint, endpoint.replace("http", "sftp"), _SFTP_LOGIN)
            else:
                options = {"base_url": endpoint, "auth": (USER, SECRET)}
                server = Server("other", endpoint, "webdav:/", options)
            yield replace(server, has_atomic_create=False)


@contextmanager
def moto():
    program = _installed("moto/bin/moto_server", "moto", "the argument `ecosystem`")
    with _serving([program, "-H", "127.0.0.1", "-p", "{port}"]) as endpoint:
        yield _s3_server(endpoint)


@contextmanager
def seaweedfs():
    program = _installed("seaweedfs/bin/weed", "SeaweedFS", "the argument `ecosystem`")
    with _data_folder(None) as data:
        command = [program, "server", f"-dir={data}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        command += ["-master.telemetry=false", "-master.peers=none", "-volume.max=100"]
        command += ["-master.volumeSizeLimitMB=64", "-volume.minFreeSpace=0", "-filer", "-s3"]
        command += ["-s3.port={port}", "-s3.port.iceberg=0", f"-s3.port.grpc={_free_port()}"]
        for part in ("master", "volume", "filer"):
            command += [f"-{part}.port={_free_port()}", f"-{part}.port.grpc={_free_port()}"]
        with _serving(command, {"AWS_ACCESS_KEY_ID": USER, "AWS_SECRET_ACCESS_KEY": SECRET}) as url:
            yield with_bucket(_s3_server(url), BUCKET)


@contextmanager
def ftp():
    if not importlib.util.find_spec("pyftpdlib"):
        raise ServerMissingError("The FTP tests need pyftpdlib")
    with _data_folder(None) as data:
        command = [sys.executable, "-I", "-m", "pyftpdlib", "-i", "127.0.0.1", "-p", "{port}"]
        with _serving([*command, "-d", data, "-w", "-u", USER, "-P", SECRET]) as endpoint:
            options = {"username": USER, "password": SECRET}
            yield Server("other", endpoint, endpoint.replace("http", "ftp"), options, data)


@contextmanager
def azurite(folder=None):
    program = _installed("azurite/node_modules/.bin/azurite-blob", "Azurite", "Node and npm")
    if not shutil.which("node"):
        raise ServerMissingError("Azurite needs Node, which is not installed")
    key = base64.b64encode(SECRET.encode()).decode()
    with _data_folder(folder) as data:
        command = [program, "--blobHost", "127.0.0.1", "--blobPort", "{port}", "--location", data]
        command += ["--silent", "--disableTelemetry", "--skipApiVersionCheck"]
        with _serving(command, {"AZURITE_ACCOUNTS": f"{USER}:{key}"}) as endpoint:
            from azure.storage.blob import BlobServiceClient

            connection = (
                f"DefaultEndpointsProtocol=http;AccountName={USER};AccountKey={key};"
                f"BlobEndpoint={endpoint}/{USER};"
            )
            with BlobServiceClient.from_connection_string(connection) as service:
                service.create_container(BUCKET)
            yield Server("azure", endpoint, f"az://{BUCKET}", {"connection_string": connection})


@contextmanager
def gcs_emulator():
    """Always behind a proxy, which enforces the ifGenerationMatch that the emulator ignores."""
    python = _installed("gcs/bin/python", "The GCS emulator", "Python's venv module")
    with (
        _serving([python, "-I", HERE / "gcs_server.py", "{port}", BUCKET]) as emulator,
        proxy_process(emulator, "gcs", guard_gcs_emulator=True) as endpoint,
    ):
        options = {"endpoint_url": endpoint, "token": "anon", "project": "test"}
        yield Server("gcs", endpoint, f"gs://{BUCKET}", options)


@contextmanager
def sftp(folder=None):
    if not all(map(importlib.util.find_spec, ("asyncssh", "paramiko"))):
        raise ServerMissingError("The SFTP tests need asyncssh and paramiko")
    with _data_folder(folder) as data:
        command = [sys.executable, "-I", HERE / "sftp_server.py", "{port}", data, USER, SECRET]
        with _serving(command) as endpoint:
            yield Server("sftp", endpoint, endpoint.replace("http", "sftp"), _SFTP_LOGIN, data)


@contextmanager
def proxy_process(upstream, kind, **settings):
    """The URL of a Proxy that has a process, and so a GIL, of its own. It keeps no log."""
    command = [sys.executable, "-I", HERE / "proxy.py", upstream, "--kind", kind, "--port={port}"]
    for name, value in settings.items():
        flag = f"--{name.replace('_', '-')}"
        if value is not None and value is not False:
            command.append(flag if value is True else f"{flag}={value}")
    with _serving(command) as endpoint:
        yield endpoint


def _installed(program, name, installer):
    path = INSTALLED / program
    if not path.exists():
        raise ServerMissingError(
            f"{name} is not installed. tests/install_servers.sh does that, with {installer}"
        )
    return path


@contextmanager
def _data_folder(parent):
    # Not a TemporaryDirectory, which a forked child would remove as it exits.
    folder = Path(tempfile.mkdtemp(prefix="ckptmgr-server-", dir=parent))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _serving(command, environment=None, health_path=None):
    """Run a server on a free port. Another process may take that port first, hence the tries."""
    for _ in range(3):
        port = _free_port()
        arguments = [str(word).replace("{port}", str(port)) for word in command]
        with tempfile.TemporaryFile() as output:
            process = subprocess.Popen(
                ["sh", "-c", _TIED_TO_PARENT, "sh", *arguments],
                env={**os.environ, **(environment or {})},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                if _comes_up(process, port, health_path):
                    yield f"http://127.0.0.1:{port}"
                    return
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.stdin.close()
                process.wait()
            output.seek(0)
            said = output.read().decode(errors="replace")[-2000:]
    raise RuntimeError(f"{command[0]} did not start:\n{said}")


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _comes_up(process, port, health_path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + 90
    while process.poll() is None and time.monotonic() < deadline:
        try:
            socket.create_connection(("127.0.0.1", port), timeout=5).close()
            if health_path:
                opener.open(f"http://127.0.0.1:{port}{health_path}", timeout=5).close()
        except OSError:
            time.sleep(0.05)
        else:
            return True
    return False

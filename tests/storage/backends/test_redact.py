import json
import logging
import traceback

import pytest

from ckptmgr.errors import ConfigError, StorageError
from ckptmgr.storage.backends.redact import redact
from tests.support.proxy import Reply
from tests.support.stores import Store

SECRET = "s3cr3t/Value+0123=="


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (f"bad {SECRET}", {"secret": SECRET}),
        (f"bad {SECRET}", {"client_kwargs": {"aws_session_token": SECRET}}),
        (f"bad {SECRET}", {"connection_string": f"AccountName=a;AccountKey={SECRET};"}),
        ("bad s3cr3t%2FValue%2B0123%3D%3D", {"account_key": SECRET}),
        (repr("s3cr3t\nkey"), {"token": {"private_key": "s3cr3t\nkey"}}),
        ("GET 'https://host/file?se=1&x=s3cr3t' failed", {}),
        ("through http://user:s3cr3t@proxy:80", {}),
        ("Authorization: Bearer s3cr3t", {}),
        ("Credential=s3cr3t/2024, Signature=s3cr3t", {}),
    ],
)
def test_secrets_are_taken_out(text, options):
    assert "s3cr3t" not in redact(text, options)


def test_secrets_of_the_environment_are_taken_out_and_other_words_stay(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    options = {"token": "anon", "key": "a", "project": "project"}
    assert redact(f"anon project\nsaid {SECRET}.", options) == "anon project said ***"


def test_no_error_or_log_line_shows_a_secret_that_the_server_echoes(proxied, opened, caplog):
    store, proxy = proxied
    options = store.storage_options
    if store.kind == "gcs":
        options["token"] = SECRET
    secret = options.get("secret") or options.get("token")
    secret = secret or options["connection_string"].partition("AccountKey=")[2].partition(";")[0]
    body = f"<Error><Code>Busy</Code><Message>echo {secret}</Message></Error>"
    if store.kind == "gcs":
        body = json.dumps({"error": {"message": f"echo {secret}"}})
    proxy.inject(Reply(503, body.encode()), times=None)
    caplog.set_level(logging.INFO)
    caplog.set_level(logging.DEBUG, "ckptmgr")
    backend = opened(store, retry_deadline=0.2)
    with pytest.raises(StorageError, match=r"echo \*\*\*") as caught:
        backend.read("file", 0, 1)
    assert caught.value.__cause__ is caught.value.__context__ is None
    assert "echo ***" in caplog.text
    shown = [caplog.text, repr(backend), backend.url, *traceback.format_exception(caught.value)]
    assert secret not in "".join(shown)


@pytest.mark.parametrize(
    "url",
    [
        "az://container/run?sig=s3cr3t",
        "s3://key:s3cr3t@bucket/run",
        "s3://key:s3cr3t/more@bucket/run",
        "sftp://user:s3cr3t/more@host/run",
        "simplecache::sftp://user:s3cr3t@host/run",
        "unknown://user:s3cr3t@host/run",
    ],
)
def test_a_refused_url_is_not_repeated(url):
    with pytest.raises(ConfigError) as caught:
        Store("any", url).open()
    assert "s3cr3t" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("scheme", ["ftp", "sftp"])
def test_a_password_with_a_slash_is_refused_and_not_quoted(scheme):
    with pytest.raises(ConfigError) as caught:
        Store(scheme, f"{scheme}://user:hunter/two@127.0.0.1/run").open()
    assert "hunter" not in str(caught.value) and caught.value.__context__ is None

"""Takes secrets out of what drivers and servers say."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

_SECRET_NAME = re.compile(r"key|secret|token|pass|credential|connection_string|auth", re.I)
_CLOUD_VARIABLE = re.compile(r"AWS_|AZURE_|GOOGLE_|FSSPEC_")
_SECRET_FIELD = re.compile(r"(?:AccountKey|SharedAccessSignature|sig)=([^;&]+)", re.I)
# Values of gcsfs's `token` that name a method.
_NOT_SECRET = frozenset({"anon", "cache", "cloud", "browser", "google_default"})
_PATTERNS = (
    re.compile(r"(://)[^/\s]*(?=@)"),
    re.compile(r"(https?://[^\s?]*\?)[^\s'\"]+"),
    re.compile(r"(\b(?:Bearer |SharedKey |(?:sig|Signature|Credential|AccountKey)=))[^\s,;&'\"]+"),
)
_LONGEST = 500


def redact(text: str, options: Mapping[str, Any]) -> str:
    """`text` on one line, without the secrets of `options` or the environment, or their like."""
    environment = {name: value for name, value in os.environ.items() if _CLOUD_VARIABLE.match(name)}
    secrets = {*_secrets(options, False), *_secrets(environment, False)}
    forms = {
        form
        for secret in secrets - _NOT_SECRET
        for form in (
            secret,
            repr(secret)[1:-1],
            unquote(secret),
            quote(secret, "", errors="ignore"),
        )
    }
    for form in sorted(forms, key=len, reverse=True):
        # A very short one is in every other word, so it counts only when it stands alone.
        pattern = re.escape(form) if len(form) > 5 else rf"(?<!\w){re.escape(form)}(?!\w)"
        text = re.sub(pattern, "***", text)
    for known in _PATTERNS:
        text = known.sub(r"\1***", text)
    return " ".join(text.split())[:_LONGEST].rstrip(".")


def _secrets(value: Any, is_secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets(item, is_secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item, is_secret)
    elif is_secret and isinstance(value, str) and value.strip():
        yield value
        yield from _SECRET_FIELD.findall(value)

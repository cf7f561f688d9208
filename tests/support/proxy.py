"""An HTTP proxy on loopback that injects faults, slows connections, and logs every request.

    with Proxy("http://127.0.0.1:9000", fault_rate=0.1, seed=1) as proxy:
        proxy.inject("403", method="GET", match="manifest.json")
        ...  # talk to proxy.url

It also runs as a process of its own: python -m tests.support.proxy --help
"""

import argparse
import http.client
import json
import random
import re
import select
import socket
import socketserver
import struct
import threading
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, quote, unquote, urlsplit

#: "reset" and "stall" never reach the server. "cut" halves the answer's body, "hang" stalls there,
#: and "lost" drops the answer; these three come after the server has done the work.
RANDOM_FAULTS = ("503", "429", "reset", "stall", "cut", "lost")

_BLOCK = 256 << 10
_NOT_FORWARDED = {"connection", "keep-alive", "expect", "transfer-encoding"}
# The status and the error code that each service gives.
_ERRORS = {
    "503": {"s3": (503, "SlowDown"), "azure": (503, "ServerBusy"), "gcs": (503, "Backend Error")},
    "500": {"s3": (500, "InternalError"), "azure": (500, "InternalError"), "gcs": (500, "Error")},
    "429": {
        "s3": (429, "TooManyRequests"),
        "azure": (429, "TooManyRequests"),
        "gcs": (429, "Rate"),
    },
    "403": {
        "s3": (403, "AccessDenied"),
        "azure": (403, "AuthorizationPermissionMismatch"),
        "gcs": (403, "The caller does not have access"),
    },
    "501": {"s3": (501, "NotImplemented"), "azure": (501, "NotImplemented"), "gcs": (501, "No")},
    "expired": {
        "s3": (400, "ExpiredToken"),
        "azure": (401, "InvalidAuthenticationInfo"),
        "gcs": (401, "Invalid Credentials"),
    },
}


@dataclass(frozen=True)
class Reply:
    """A fault that is a whole answer, given in the server's place."""

    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)


@dataclass
class Request:
    """A line of the log. It is there from the request's start, and filled in as bytes move."""

    method: str
    target: str  # The path and the query, percent-decoded.
    headers: dict  # Names in lower case.
    connection: int = 0  # The client's port.
    fault: str | Reply | None = None
    status: int | None = None
    uploaded: int = 0
    downloaded: int = 0


@dataclass
class _Rule:
    fault: str | Reply
    times: float
    skip: int
    method: str | None
    match: object

    def fits(self, request):
        if self.method not in (None, request.method):
            return False
        return (
            self.match(request) if callable(self.match) else re.search(self.match, request.target)
        )


class Proxy:
    """All settings but `upstream` and `kind` may be changed while it runs.

    `kind` is "s3", "gcs" or "azure", and words the errors. `rate` is in bytes a second for each
    connection, `link_rate` for all together, and `latency` in seconds for each request.
    `down = True` resets every connection.
    `on_request` is called with each Request before it goes on, and may hold it back.
    """

    def __init__(
        self,
        upstream,
        kind="s3",
        *,
        fault_rate=0.0,
        faults=RANDOM_FAULTS,
        seed=0,
        latency=0.0,
        rate=None,
        link_rate=None,
        stall=30.0,
        guard_gcs_emulator=False,
        keep_log=True,
        port=0,
    ):
        self.upstream = urlsplit(upstream).netloc
        self.kind = kind
        self.fault_rate, self.faults = fault_rate, faults
        self.latency, self.rate, self.stall = latency, rate, stall
        self.link_rate, self._link_free = link_rate, 0.0
        self.guard_gcs_emulator = guard_gcs_emulator
        self.down = False
        self.on_request = None
        self.log = []
        self.most_in_flight = 0
        self._keep_log = keep_log
        self._in_flight = 0
        self._rules = []
        self._random = random.Random(seed)
        self._lock = threading.Lock()
        self._emulator_lock = threading.Lock()
        self._sockets = set()
        self._server = _Server(("127.0.0.1", port), _Handler)
        self._server.proxy = self
        self.url = f"http://127.0.0.1:{self._server.server_address[1]}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self._server.shutdown()
        self._server.server_close()
        for client in tuple(self._sockets):
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def inject(self, fault, *, times=1, skip=0, method=None, match=""):
        """Fail `times` requests, or all if None, once `skip` have passed.

        `fault` is one of RANDOM_FAULTS, "hang", "403", "500", "501", "expired", or a Reply.
        `match` is a pattern that is searched in a Request's target, or a function of the Request.
        """
        with self._lock:
            limit = float("inf") if times is None else times
            self._rules.append(_Rule(fault, limit, skip, method, match))

    def reset(self):
        """Forget the log and the injected faults."""
        with self._lock:
            self._rules.clear()
            self.log.clear()
            self.most_in_flight = 0

    def requests(self, method=None, match=""):
        """The lines of the log that fit, as in `inject`."""
        rule = _Rule("", 0, 0, method, match)
        return [request for request in tuple(self.log) if rule.fits(request)]

    def uploaded(self, match=""):
        return sum(request.uploaded for request in self.requests(match=match))

    def cross_link(self, nbytes):
        """Wait until the link has carried these bytes, after those that came before them."""
        with self._lock:
            # A thread that wakes a little late must not leave the link idle.
            start = max(self._link_free, time.monotonic() - 0.01)
            done = self._link_free = start + nbytes / self.link_rate
        time.sleep(max(0.0, done - time.monotonic()))

    def downloaded(self, match=""):
        return sum(request.downloaded for request in self.requests(match=match))

    def _begin(self, request):
        with self._lock:
            request.fault = self._choose_fault(request)
            if self._keep_log:
                self.log.append(request)
            self._in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self._in_flight)

    def _end(self):
        with self._lock:
            self._in_flight -= 1

    def _choose_fault(self, request):
        if self.down:
            return "down"
        for rule in self._rules:
            if rule.times > 0 and rule.fits(request):
                if rule.skip:
                    rule.skip -= 1
                    continue
                rule.times -= 1
                return rule.fault
        if self._random.random() < self.fault_rate:
            return self._random.choice(self.faults)
        return None


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    allow_reuse_address = True
    request_queue_size = 256

    def shutdown_request(self, request):
        request.close()  # Without a FIN first, so that a reset is one.


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.proxy = self.server.proxy
        self.proxy._sockets.add(self.connection)
        self.upstream = http.client.HTTPConnection(self.proxy.upstream, timeout=120)
        self.buffer = memoryview(bytearray(_BLOCK))
        try:
            super().handle()
        except (OSError, http.client.HTTPException):
            self._reset()
        finally:
            self.upstream.close()
            self.proxy._sockets.discard(self.connection)

    def log_message(self, *args):
        pass

    def _serve(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.entry = Request(self.command, unquote(self.path), headers, self.client_address[1])
        self.proxy._begin(self.entry)
        try:
            if self.proxy.on_request:
                self.proxy.on_request(self.entry)
            time.sleep(self.proxy.latency)
            self._respond(self.entry.fault)
        finally:
            self.proxy._end()

    do_GET = do_PUT = do_POST = do_DELETE = do_HEAD = do_PATCH = _serve

    def _respond(self, fault):
        if "chunked" in self.headers.get("Transfer-Encoding", ""):
            self.close_connection = True
            self._reply(Reply(411))
        elif fault in ("down", "reset"):
            next(self._request_body(), None)
            self._reset()
        elif fault == "stall":
            self._stall()
        elif isinstance(fault, Reply) or fault in _ERRORS:
            for _ in self._request_body():
                pass
            self._reply(fault if isinstance(fault, Reply) else _error(self.proxy.kind, fault))
        elif self.proxy.guard_gcs_emulator:
            self._relay(*self._ask_gcs_emulator())
        else:
            answer = self._forward(self._request_body())
            if answer.chunked or answer.length is None:
                self._relay(answer.status, answer.getheaders(), answer.read())
            else:
                self._relay(answer.status, answer.getheaders(), answer)

    def _request_body(self):
        left = int(self.headers.get("Content-Length", 0))
        for block in self._paced(self.rfile, left):
            self.entry.uploaded += len(block)
            yield block

    def _paced(self, source, size):
        """`size` bytes of a stream or of bytes, in blocks that keep to the connection's rate."""
        started, done, rate = time.monotonic(), 0, self.proxy.rate
        step = min(_BLOCK, max(1, int(rate) // 50)) if rate else _BLOCK
        while done < size:
            count = min(step, size - done)
            if isinstance(source, bytes):
                block = memoryview(source)[done : done + count]
            else:
                block = self.buffer[: source.readinto(self.buffer[:count])]
            if not block:
                raise ConnectionResetError("the body ended early")
            done += len(block)
            if rate:
                time.sleep(max(0.0, started + done / rate - time.monotonic()))
            if self.proxy.link_rate:
                self.proxy.cross_link(len(block))
            yield block

    def _forward(self, blocks):
        if self.upstream.sock and _is_readable(self.upstream.sock, 0):
            self.upstream.close()  # The server has hung up on an idle connection.
        # The Host header stays the client's, since S3 signs it.
        self.upstream.putrequest(self.command, self.path, skip_host=True, skip_accept_encoding=True)
        for name, value in self.headers.items():
            if name.lower() not in _NOT_FORWARDED:
                self.upstream.putheader(name, value)
        self.upstream.endheaders()
        is_listening = True
        for block in blocks:
            try:
                if is_listening:
                    self.upstream.send(block)
            except ConnectionError:  # It may have refused already, and then its answer counts.
                is_listening = False
        return self.upstream.getresponse()

    def _ask_gcs_emulator(self):
        """It ignores ifGenerationMatch, keeps a cut upload, and serves one request at a time."""
        body = [bytes(block) for block in self._request_body()]
        with self.proxy._emulator_lock if self.command != "GET" else nullcontext():
            if not self._generation_matches(body):
                error = {"error": {"code": 412, "message": "A precondition did not hold"}}
                return 412, [], json.dumps(error).encode()
            answer = self._forward(body)
            return answer.status, answer.getheaders(), answer.read()

    def _generation_matches(self, body):
        url = urlsplit(self.path)
        query = parse_qs(url.query)
        upload = re.fullmatch(r"/upload(/storage/v1/b/[^/]+/o)", url.path)
        if not upload or "ifGenerationMatch" not in query:
            return True
        if "name" in query:
            name = query["name"][0]
        else:  # In the multipart form, the name is in the JSON that comes first.
            name = json.loads(re.search(rb"\{.*\}", body[0])[0])["name"]
        self.upstream.request("GET", f"{upload[1]}/{quote(name, safe='')}")
        answer = self.upstream.getresponse()
        content = answer.read()
        generation = "0" if answer.status == 404 else json.loads(content)["generation"]
        return generation == query["ifGenerationMatch"][0]

    def _reply(self, reply):
        self._relay(reply.status, reply.headers.items(), reply.body)

    def _relay(self, status, headers, body):
        fault = self.entry.fault
        size = len(body) if isinstance(body, bytes) else body.length
        if fault == "lost" or (fault == "cut" and not size):
            self._reset()
            return
        self.entry.status = status
        headers = {name.lower(): value for name, value in headers}
        if self.command != "HEAD" or "content-length" not in headers:
            headers["content-length"] = size
        self.send_response_only(status)
        for name in headers.keys() - _NOT_FORWARDED:
            self.send_header(name, headers[name])
        self.end_headers()
        if self.command == "HEAD":
            size = 0
        for block in self._paced(body, size // 2 if fault in ("cut", "hang") else size):
            self.entry.downloaded += len(block)
            self.wfile.write(block)
        if fault == "hang":
            self._stall()
        elif fault == "cut":
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_WR)
        elif not isinstance(body, bytes):
            body.read()  # This frees the connection for the next request.

    def _stall(self):
        """Take what comes and say nothing, until the client gives up or `stall` seconds pass."""
        end = time.monotonic() + self.proxy.stall
        while _is_readable(self.connection, max(0.0, end - time.monotonic())):
            if not self.connection.recv_into(self.buffer):
                break
        self._reset()

    def _reset(self):
        self.close_connection = True
        with suppress(OSError):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def _is_readable(connection, seconds):
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(1000 * seconds))


def _error(kind, fault):
    status, code = _ERRORS[fault][kind]
    if kind == "gcs":
        body = json.dumps({"error": {"code": status, "message": code}})
        return Reply(status, body.encode(), {"Content-Type": "application/json"})
    body = f"<Error><Code>{code}</Code><Message>Injected by the proxy</Message></Error>"
    headers = {"Content-Type": "application/xml"}
    return Reply(
        status, body.encode(), headers | ({"x-ms-error-code": code} if kind == "azure" else {})
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("upstream", help="the server's URL")
    parser.add_argument("--kind", choices=("s3", "gcs", "azure"), default="s3")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--fault-rate", type=float, default=0.0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--latency", type=float, default=0.0, help="seconds for each request")
    parser.add_argument("--rate", type=float, help="bytes a second for each connection")
    parser.add_argument("--link-rate", type=float, help="bytes a second for all together")
    parser.add_argument("--stall", type=float, default=30.0, help="seconds that a stall lasts")
    parser.add_argument("--guard-gcs-emulator", action="store_true")
    with Proxy(**vars(parser.parse_args()), keep_log=False):
        threading.Event().wait()


if __name__ == "__main__":
    main()

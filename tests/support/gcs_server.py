"""Runs the GCS emulator, in its own environment: python gcs_server.py PORT BUCKET"""

import socketserver
import sys
import threading

from gcp_storage_emulator.handlers import objects
from gcp_storage_emulator.server import HANDLERS, create_server
from gcp_storage_emulator.storage import Storage

# In memory too it would write out the record of every object at each request, and keep the
# bytes of deleted ones. Both grow over a test run.
Storage._write_config_to_file = lambda self: None
Storage._bucket_soft_delete_retention_seconds = lambda self, bucket: 0
socketserver.TCPServer.request_queue_size = 256

finished = {}
report, finalize, upload = (
    objects._resumable_incomplete,
    objects._finalize_resumable_object,
    objects.upload_partial,
)


def report_no_range_while_empty(response, storage, upload_id, fallback_end=0):
    report(response, storage, upload_id, fallback_end)
    if not storage.get_resumable_byte_count(upload_id):
        del response._headers["Range"]


def finalize_and_remember(response, storage, record, data, upload_id):
    finalize(response, storage, record, data, upload_id)
    finished[upload_id] = record


def upload_idempotently(request, response, storage, *args, **kwargs):
    upload_id = request.query["upload_id"][0]
    span = objects._parse_resumable_content_range(request.get_header("Content-Range", ""))
    if upload_id in finished:
        _ = request.data  # Takes the body off the connection.
        response.json(finished[upload_id])
    elif span and span["end"] and span["end"] < storage.get_resumable_byte_count(upload_id):
        _ = request.data
        report(response, storage, upload_id)
    else:
        upload(request, response, storage)


# A resumable upload that is retried meets three answers that differ from those of GCS: the state
# of one that is empty, the state of one that has ended, and a part that comes twice.
objects._resumable_incomplete = report_no_range_while_empty
objects._finalize_resumable_object = finalize_and_remember
for _, handlers in HANDLERS:
    if handlers.get("PUT") is upload:
        handlers["PUT"] = upload_idempotently

create_server("127.0.0.1", int(sys.argv[1]), in_memory=True, default_bucket=sys.argv[2]).start()
threading.Event().wait()

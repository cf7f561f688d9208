"""Runs the GCS emulator, in its own environment: python gcs_server.py PORT BUCKET"""

import socketserver
import sys
import threading

from gcp_storage_emulator.server import create_server
from gcp_storage_emulator.storage import Storage

# In memory too it would write out the record of every object at each request, and keep the
# bytes of deleted ones. Neither shows through its API, and both grow over a test run.
Storage._write_config_to_file = lambda self: None
Storage._bucket_soft_delete_retention_seconds = lambda self, bucket: 0
socketserver.TCPServer.request_queue_size = 256

create_server("127.0.0.1", int(sys.argv[1]), in_memory=True, default_bucket=sys.argv[2]).start()
threading.Event().wait()

"""A module whose import brings DeepSpeed along, so that the launcher imports it for all ranks."""

from tests.integrations import lightning_sharded_job
from tests.support.deepspeed_cpu import import_deepspeed

import_deepspeed()


class Net(lightning_sharded_job.Net):
    pass

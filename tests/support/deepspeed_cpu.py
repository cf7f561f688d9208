"""DeepSpeed on the CPU over gloo, for the tests of the `deepspeed` environment."""

import os


def import_deepspeed():
    """Call it in each process, before anything else imports DeepSpeed.

    None of its ops is compiled then, so use torch's optimizers.
    """
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    # Otherwise it builds `deepspeed_shm_comm` as it joins the process group.
    deepspeed.ops.__compatible_ops__ = {}
    return deepspeed

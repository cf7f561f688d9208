"""The disk benchmark and tuner behind `python -m ckptmgr_aio`."""

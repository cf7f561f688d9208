"""The disk benchmark and tuner behind `python -m ckptmgr_aio`.

cli.py      the arguments and the output
measure.py  times reads and writes, in one process or several
tune.py     the sweep over the handle's settings
"""

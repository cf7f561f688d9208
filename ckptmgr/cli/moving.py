"""cp, export and import."""

from typing import Annotated

from typer import Argument, Option

from ckptmgr import convert
from ckptmgr.cli import options as opt
from ckptmgr.cli import output as out
from ckptmgr.cli import pick
from ckptmgr.cli.tables import amount_of, list_checkpoints


def cp(
    source: Annotated[str, Argument(metavar="SRC", help="A run, or one checkpoint's folder.")],
    target: Annotated[
        str, Argument(metavar="DST", help="The run to copy into, or RUN/checkpoint.N.")
    ],
    number: Annotated[
        int | None, Option("--number", metavar="N", min=0, help="Copy only this checkpoint.")
    ] = None,
    steps: pick.Steps = None,
    bests: pick.Bests = None,
    as_json: opt.Json = False,
    prefix: opt.Prefix = opt.PREFIX,
    storage: opt.Storage = None,
    source_storage: opt.SourceStorage = None,
    target_storage: opt.TargetStorage = None,
    source_backend: Annotated[
        str | None, Option("--source-backend", metavar="NAME", help="disk, object or rename.")
    ] = None,
    target_backend: Annotated[
        str | None, Option("--target-backend", metavar="NAME", help="disk, object or rename.")
    ] = None,
    config: opt.Config = None,
) -> None:
    """Copy a run or one checkpoint between any two stores.

    Each copy is verified and appears whole or not at all. What is there already is skipped, so
    after an interruption, run it again.

    \b
    Examples:
      ckptmgr cp runs/a s3://bucket/a
      ckptmgr cp s3://bucket/a gs://other/a --number 7
      ckptmgr cp s3://open/a s3://mine/a --source-option anon=true
    """
    store = opt.Store(prefix, [*(storage or ()), *(source_storage or ())], source_backend, config)
    copied = convert.copy_checkpoints(
        source,
        target,
        number=pick.one(store, source, number, steps, bests),
        prefix=prefix,
        source_options=opt.storage_options(storage, source_storage),
        target_options=opt.storage_options(storage, target_storage),
        source_backend=source_backend,
        target_backend=target_backend,
        config=opt.settings(config),
        progress=out.shows_bars(),
    )
    if as_json:
        out.say_json(copied)
    elif copied:
        list_checkpoints(copied)
        out.say(f"Copied {amount_of(copied)}")
    else:
        out.say("Nothing to copy: all is there already")


def export(
    source: opt.RunOrFolder,
    target: Annotated[
        str, Argument(metavar="OUT", help="NAME.safetensors, NAME.pt or a folder: a path or a URL.")
    ],
    number: Annotated[
        int | None,
        Option("--number", metavar="N", min=0, help="Which checkpoint. By default the newest."),
    ] = None,
    steps: pick.Steps = None,
    bests: pick.Bests = None,
    key: Annotated[
        str | None,
        Option(
            "--key",
            metavar="KEY",
            help="The object, or a path such as ema/shadow. By default all for .pt, "
            "and else the model.",
        ),
    ] = None,
    max_shard_size: Annotated[
        str | None, Option("--max-shard-size", metavar="SIZE", help="For a folder. By default 5GB.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the file, or the weights in the folder.")
    ] = False,
    allow_pickle: opt.AllowPickle = False,
    as_json: opt.Json = False,
    prefix: opt.Prefix = opt.PREFIX,
    storage: opt.Storage = None,
    source_storage: opt.SourceStorage = None,
    target_storage: opt.TargetStorage = None,
    backend: opt.BackendName = None,
    config: opt.Config = None,
    dtype: Annotated[
        str | None,
        Option("--dtype", metavar="TYPE", help="Cast floating-point tensors, as to bfloat16."),
    ] = None,
    average: Annotated[
        int | None,
        Option(
            "--average",
            metavar="N",
            min=1,
            help="Average the N checkpoints that end with the chosen one.",
        ),
    ] = None,
    tied_once: Annotated[
        bool, Option("--tied-once", help="Write a tied weight under its first name alone.")
    ] = False,
    weights_only: Annotated[
        bool, Option("--weights-only", help="Leave the optimizers out of Lightning's .ckpt.")
    ] = False,
) -> None:
    """Write a checkpoint as safetensors or a torch.save file.

    The name of OUT chooses the form. A folder gets shards and the index that from_pretrained
    reads; add the model's config.json to it. Tensors that ranks saved in parts come out whole.

    \b
    Examples:
      ckptmgr export runs/a model.safetensors --best loss
      ckptmgr export s3://bucket/run release/ --number 7 --key ema
      ckptmgr export runs/a release/ --average 5 --dtype bfloat16 --tied-once
      ckptmgr export runs/a everything.pt
    """
    from ckptmgr.convert.arguments import split
    from ckptmgr.storage.backends import open_backend

    settings, target_options = opt.settings(config), opt.storage_options(storage, target_storage)
    store = opt.Store(prefix, [*(storage or ()), *(source_storage or ())], backend, config)
    checkpoint = convert.export_checkpoint(
        source,
        target,
        number=pick.one(store, source, number, steps, bests),
        key=key,
        overwrite=overwrite,
        max_shard_size=max_shard_size,
        prefix=prefix,
        source_options=opt.storage_options(storage, source_storage),
        target_options=target_options,
        source_backend=backend,
        config=settings,
        allow_pickle=allow_pickle,
        progress=out.shows_bars(),
        dtype=dtype,
        average=average,
        tied_once=tied_once,
        weights_only=weights_only,
    )
    # As a backend shows it: a URL as it was typed may hold a password.
    folder, name = split(target)
    url = open_backend(folder, storage_options=target_options, config=settings).url_of(name)
    if as_json:
        out.say_json({"checkpoint": checkpoint, "path": url})
    else:
        of = f"the average of {average} checkpoints up to " if (average or 1) > 1 else ""
        out.say(f"Exported {of}checkpoint {checkpoint.number} to {url}")


def import_(
    source: Annotated[
        list[str], Argument(metavar="SRC...", help="Files or folders: paths or URLs.")
    ],
    target: opt.RunPath,
    name: Annotated[
        str | None,
        Option(
            "--name",
            metavar="NAME",
            help="Store all of it as this one object. A bare state dict is 'model' by default.",
        ),
    ] = None,
    step: Annotated[
        int | None, Option("--step", metavar="N", help="The step to label it with.")
    ] = None,
    strip_prefix: Annotated[
        str | None,
        Option("--strip-prefix", metavar="TEXT", help="Take this off the keys, such as 'module.'."),
    ] = None,
    allow_pickle: opt.AllowPickle = False,
    as_json: opt.Json = False,
    prefix: opt.Prefix = opt.PREFIX,
    storage: opt.Storage = None,
    source_storage: opt.SourceStorage = None,
    target_storage: opt.TargetStorage = None,
    backend: opt.BackendName = None,
    config: opt.Config = None,
) -> None:
    """Save a file of another format as a run's next checkpoint.

    SRC is a torch.save file, a safetensors file, a folder of safetensors shards, or a folder of
    torch.distributed.checkpoint, which needs --allow-pickle. Several are checked first, and then
    saved in the order of their steps.

    \b
    Examples:
      ckptmgr import model.safetensors runs/a
      ckptmgr import old.pt s3://bucket/run --step 5000
      ckptmgr import dcp/step-100 runs/a --allow-pickle
      ckptmgr import old/step-*.pt runs/a
    """
    imported = convert.import_checkpoint(
        source,
        target,
        name=name,
        step=step,
        strip_prefix=strip_prefix,
        allow_pickle=allow_pickle,
        prefix=prefix,
        source_options=opt.storage_options(storage, source_storage),
        target_options=opt.storage_options(storage, target_storage),
        target_backend=backend,
        config=opt.settings(config),
        progress=out.shows_bars(),
    )
    if as_json:
        out.say_json(imported if len(source) > 1 else imported[0])
        return
    for checkpoint in imported:
        out.say(f"Imported {out.size_text(checkpoint.nbytes)} as {checkpoint.path}")

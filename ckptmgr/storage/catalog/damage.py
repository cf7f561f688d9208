"""The record of the damage that reads have found."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ckptmgr.format.files import FileRecord


@dataclass(eq=False)
class Damage:
    """The damage found in one location. Retention, incremental saves and mirrors all consult it.

    It lives in memory, in the manager whose read found the damage. Any thread may add to it.
    """

    #: Damaged checkpoints. They count towards no retention rule, and no save reuses their files.
    numbers: set[int] = field(default_factory=set)
    #: Those of them that a background copy found. No caller has been told, so `wait` must raise.
    unreported: set[int] = field(default_factory=set)
    #: The folder and name of each file that a read found damaged or missing, even if another
    #: replica made up for it. On a rank other than 0 this alone keeps it out of the next save.
    files: set[tuple[str, str]] = field(default_factory=set)
    #: Linked files share their damage, so the next save or copy here must reuse nothing.
    #: The writer that does so clears this.
    forbids_reuse: bool = False
    #: The primary's record holds those of its mirrors.
    mirrors: list["Damage"] = field(default_factory=list)

    def add(self, number: int) -> None:
        """Record a damaged checkpoint."""
        if number not in self.numbers:
            self.numbers.add(number)
            # A read that combined several replicas is recorded at the primary, whichever was bad.
            for record in (self, *self.mirrors):
                record.forbids_reuse = True

    def files_in(self, folder: str) -> set[str]:
        """The names of the damaged files of one checkpoint."""
        return {name for where, name in self.files.copy() if where == folder}

    def intact(self, folder: str, records: Iterable[FileRecord]) -> list[FileRecord]:
        """Those files of one checkpoint in which no read has found damage."""
        return [record for record in records if (folder, record.name) not in self.files]

    def forget(self, number: int, folder: str) -> None:
        """A new checkpoint was committed under this number."""
        self.numbers.discard(number)
        self.files.difference_update([(folder, name) for name in self.files_in(folder)])

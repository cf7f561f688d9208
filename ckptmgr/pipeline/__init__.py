"""Plans pieces, snapshots, writes and reads them, within a memory budget."""

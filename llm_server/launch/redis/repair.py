"""Repairs the private Redis's append-only file, whose end a power cut can leave full of zeros."""

import shutil
import subprocess
from datetime import UTC, datetime
from pathlib import Path

from llm_server.launch.children import LaunchError

SMALL_LOSS_BYTES = 16384  # about what one second of requests writes


def repair_append_only_file(program: str, folder: Path) -> str | None:
    """Says what was lost, if anything was wrong. No Redis may be running on the folder."""
    # Redis 7 and later keep several files, of which only the last is appended to.
    numbered = folder.glob("appendonlydir/appendonly.aof.*.incr.aof")
    path = max(
        numbered, key=lambda one: int(one.suffixes[1][1:]), default=folder / "appendonly.aof"
    )
    if not path.exists() or not (before := path.stat()).st_size or _check(program, path):
        return None
    copy = folder / f"damaged-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}-{path.name}"
    try:
        shutil.copyfile(path, copy)
    except OSError as error:
        copy.unlink(missing_ok=True)
        raise LaunchError(f"{path} is damaged, and no copy can be kept: {error}") from None
    if not _check(program, path, "--fix"):
        copy.unlink()
        raise LaunchError(f"{path} is damaged beyond repair. Move it away, and restore a backup.")
    with copy.open("rb") as file:
        file.seek(path.stat().st_size)
        dropped = file.read()
    written = datetime.fromtimestamp(before.st_mtime, UTC)
    lost = f"the last changes before {written:%Y-%m-%d %H:%M:%S} UTC"
    if (data := len(dropped) - dropped.count(0)) > SMALL_LOSS_BYTES:
        lost = f"all after the damage, {data / before.st_size:.0%} of the file; consider `restore`"
    return (
        f"Repaired Redis's file, which was damaged, as by a power cut. Its last {len(dropped):,} "
        f"bytes were dropped, {dropped.count(0):,} of them zeros. Lost: {lost}. "
        f"`llm-server audit` shows which new keys and bans were kept. "
        f"The damaged file is kept as {copy}"
    )


def _check(program: str, path: Path, *flags: str) -> bool:
    # The server is its own checker when it is called by that name.
    command = ["redis-check-aof", *flags, str(path)]
    done = subprocess.run(command, executable=program, input=b"y\n", capture_output=True)
    return done.returncode == 0

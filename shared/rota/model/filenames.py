"""Where a job's standard streams go: Slurm's filename patterns."""

import re

from rota.model.job import BATCH, Spec

NULL = b"/dev/null"
NO_TASK = 4294967294  # What Slurm makes of %a outside an array.
_PATTERN = re.compile(rb"%(\d*)(.)", re.DOTALL)
_WIDEST = 10


def stream_paths(
    spec: Spec, job_id: int, array_id: int, task: int | None, node: str
) -> tuple[bytes, bytes, bytes]:
    """Absolute paths of input, output and error. Without a node, %N is left as it is."""
    index = NO_TASK if task is None else task
    values: dict[bytes, int | str] = {
        b"%": "%",
        b"A": array_id or job_id,
        b"a": index,
        b"b": index % 10,
        b"J": job_id,
        b"j": job_id,
        b"N": node or "%N",
        b"n": 0,
        b"s": BATCH,
        b"t": 0,
        b"u": spec.owner.user,
        b"x": spec.name,
    }

    def fill(match: re.Match[bytes]) -> bytes:
        value = values.get(match[2])
        if isinstance(value, int):
            return b"%0*d" % (min(int(match[1] or 0), _WIDEST), value)
        return match[0] if value is None else value.encode()

    def resolve(pattern: bytes) -> bytes:
        # A backslash anywhere switches the patterns off.
        path = pattern.replace(b"\\", b"") if b"\\" in pattern else _PATTERN.sub(fill, pattern)
        return path if path.startswith(b"/") else spec.workdir.rstrip(b"/") + b"/" + path

    stdout = spec.stdout or (b"slurm-%A_%a.out" if array_id else b"slurm-%j.out")
    return resolve(spec.stdin or NULL), resolve(stdout), resolve(spec.stderr or stdout)

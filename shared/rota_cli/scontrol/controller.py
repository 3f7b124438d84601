"""scontrol ping, takeover and reconfigure."""

from __future__ import annotations

from rota.client.local import LocalClient
from rota.errors import RotaError
from rota_cli.command import CommandError, complain
from rota_cli.scontrol.words import expect, refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.api.cluster import Diagnosis, Reconfigured
    from rota_cli.scontrol.words import Session

_PING_PATIENCE_S = 3


def ping(session: Session, words: list[str]) -> int:
    """Health checks call this, so it does not wait out an outage as other commands do."""
    expect("ping", words, 0, 0)
    try:
        diagnosis: Diagnosis = LocalClient(patience=_PING_PATIENCE_S).call("diag")
    except RotaError:
        print("Slurmctld(primary) at (null) is DOWN", flush=True)
        raise
    print(*liveness(diagnosis), sep="\n")
    return int(not _is_up(diagnosis))


def liveness(diagnosis: Diagnosis) -> list[str]:
    """The leader is the primary. Each warm standby is a backup."""
    leader, standbys = diagnosis["leader"], diagnosis["standby_hosts"]
    host, state = leader["host"] if leader else "(null)", "UP" if _is_up(diagnosis) else "DOWN"
    lines = [f"Slurmctld(primary) at {host} is {state}"]
    for number, standby in enumerate(standbys, 1):
        lines.append(f"Slurmctld(backup{number if len(standbys) > 1 else ''}) at {standby} is UP")
    return lines


def _is_up(diagnosis: Diagnosis) -> bool:
    return bool(diagnosis["leader"]) and not (diagnosis["stalled"] or diagnosis["store_error"])


def takeover(session: Session, words: list[str]) -> int:
    if words:
        raise CommandError("scontrol: error: takeover takes no index: any warm standby may lead")
    try:
        session.client.call("takeover")
    except RotaError as error:
        raise refusal("slurm_takeover error", error) from None
    return 0


def reconfigure(session: Session, words: list[str]) -> int:
    expect("reconfigure", words, 0, 0)
    try:
        result: Reconfigured = session.client.call("reconfigure")
    except RotaError as error:
        raise refusal("slurm_reconfigure error", error) from None
    for warning in () if session.flags.get("quiet") else result["warnings"]:
        complain(f"scontrol: warning: {warning}")
    return 0

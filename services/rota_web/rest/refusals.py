"""From a RotaError to an HTTP status, and to Slurm's number and phrase for it."""

from http import HTTPStatus
from typing import TYPE_CHECKING, NamedTuple, TypedDict

from rota.errors import RotaError

if TYPE_CHECKING:
    from rota.errors import Code


class HttpError(RotaError):
    """A refusal for which HTTP has a more exact status than the code's."""

    def __init__(self, status: HTTPStatus, code: "Code", message: str) -> None:
        super().__init__(code, message)
        self.status = status


def malformed(message: str) -> HttpError:
    return HttpError(HTTPStatus.BAD_REQUEST, "invalid", f"Failure during parsing: {message}")


class Meaning(NamedTuple):
    status: HTTPStatus
    number: int
    phrase: str


_AGAIN = "Resource temporarily unavailable"
_UNREACHABLE = "Unable to contact slurm controller (connect failure)"
_BY_CODE = {
    "invalid": Meaning(HTTPStatus.UNPROCESSABLE_ENTITY, 9000, "Invalid request"),
    "unauthenticated": Meaning(HTTPStatus.UNAUTHORIZED, 1007, "Protocol authentication error"),
    "denied": Meaning(HTTPStatus.FORBIDDEN, 2002, "Access/permission denied"),
    "not_found": Meaning(HTTPStatus.NOT_FOUND, 9003, "Nothing found with query"),
    "conflict": Meaning(HTTPStatus.CONFLICT, 2037, "Requested operation is presently disabled"),
    "key_reused": Meaning(HTTPStatus.CONFLICT, 9000, "Invalid request"),
    "limit": Meaning(HTTPStatus.UNPROCESSABLE_ENTITY, 9205, "Request too large to process"),
    "full": Meaning(HTTPStatus.SERVICE_UNAVAILABLE, 11, _AGAIN),
    "throttled": Meaning(HTTPStatus.TOO_MANY_REQUESTS, 11, _AGAIN),
    "unavailable": Meaning(HTTPStatus.SERVICE_UNAVAILABLE, 1800, _UNREACHABLE),
    "internal": Meaning(HTTPStatus.INTERNAL_SERVER_ERROR, 2090, "Internal error"),
}

# Rota's refusals begin with the words that Slurm's users know, and those have numbers.
_NUMBERS = {
    "Invalid partition name specified": 2000,
    "No partition specified or system default partition": 2001,
    "User's group not permitted to use this partition": 2003,
    "More processors requested than permitted": 2005,
    "Node count specification invalid": 2006,
    "Job script not specified": 2009,
    "Invalid user id": 2010,
    "Requested node configuration is not available": 2014,
    "Invalid job id specified": 2017,
    "Invalid node name specified": 2018,
    "Job can not be altered now, try again later": 2020,
    "Job is pending execution": 2024,
    "Invalid feature specification": 2029,
    "Requested operation not supported on this system": 2036,
    "Job dependency problem": 2038,
    "Memory specification can not be satisfied": 2044,
    "Invalid account or account/partition combination specified": 2045,
    "Invalid license specification": 2048,
    "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)": 2050,
    "Requested time limit is invalid (missing or exceeds some limit)": 2051,
    "Access denied to requested reservation": 2052,
    "Requested reservation is invalid": 2053,
    "Job cannot be submitted without the current working directory specified": 2063,
    "Invalid qos specification": 2066,
    "Required partition not available (inactive or drain)": 2070,
    "Circular job dependency": 2071,
    "Invalid generic resource (gres) specification": 2072,
    "Job is no longer pending execution": 2073,
    "Invalid job array specification": 2081,
    "Job has already finished": 2084,
    "Burst Buffer request invalid": 2094,
    "Invalid group id": 2113,
    "Invalid cluster name": 7104,
    "Failure during parsing": 9001,
}


def meaning(error: RotaError) -> Meaning:
    status, number, phrase = _BY_CODE[error.code]
    if (opening := error.message.partition(": ")[0]) in _NUMBERS:
        number, phrase = _NUMBERS[opening], opening
    return Meaning(error.status if isinstance(error, HttpError) else status, number, phrase)


class Problem(TypedDict):
    code: str
    message: str


class Refusal(TypedDict):
    """How the routes under /v1/ refuse."""

    error: Problem

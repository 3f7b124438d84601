"""One request, as its handler sees it: who asks, and what the reply should warn them of."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from aiohttp import web

from rota import limits
from rota.api.tokens import Identity, Token
from rota.errors import RotaError
from rota_web.backend import BACKEND, Backend, token_of
from rota_web.rest.envelope import Caution

T = TypeVar("T")

USER_HEADER = "X-SLURM-USER-NAME"
_MOST_WARNINGS = 100


@dataclass(slots=True)
class Call:
    backend: Backend
    token: str = field(repr=False)
    who: Identity
    warnings: list[Caution] = field(default_factory=list)
    _begun: bool = False

    async def ask(self, verb: str, body: object, into: type[T]) -> T:
        begun, self._begun = self._begun, True
        return await self.backend.ask(verb, body, into, self.token, begun=begun)

    def pages(self, verb: str, query: Mapping[str, object]) -> AsyncIterator[list[Any]]:
        return self.backend.pages(verb, query, self.token)

    async def rows(self, verb: str, query: Mapping[str, object]) -> list[Any]:
        """For a listing that the size of the site bounds, and not that of the queue."""
        return [row async for page in self.pages(verb, query) for row in page]

    def warn(self, source: str, description: str) -> None:
        if len(self.warnings) < _MOST_WARNINGS:
            self.warnings.append(Caution(description, source))


async def authenticate(request: web.Request) -> Call:
    """As in Slurm, an administrator's token acts as the user whom the request names."""
    backend, token = request.app[BACKEND], token_of(request)
    who = await backend.ask("whoami", {}, Identity, token)
    name = request.headers.get(USER_HEADER) or who["user"]
    if name != who["user"]:
        if not who["admin"]:
            raise RotaError("unauthenticated", f"{USER_HEADER} does not name the token's user")
        if len(name) > limits.TEXT_LENGTH or not name.isprintable():
            raise RotaError("invalid", f"{USER_HEADER} is not a user's name")
        token = (await backend.ask("proxy_token", {"user": name}, Token, token))["token"]
        who = await backend.ask("whoami", {}, Identity, token)
    return Call(backend, token, who)


@dataclass(slots=True)
class Listing(Generic[T]):
    """A reply whose list `key` is written a page at a time, so that it is never held whole."""

    reply: T
    key: str
    pages: AsyncIterator[Sequence[Any]]
    convert: Callable[[Any], object]

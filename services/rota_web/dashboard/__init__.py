"""The read-only dashboard."""

from aiohttp import web

routes = web.RouteTableDef()

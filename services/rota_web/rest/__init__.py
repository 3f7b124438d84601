"""Slurm's REST API, and Rota's own views."""

from aiohttp import web

routes = web.RouteTableDef()

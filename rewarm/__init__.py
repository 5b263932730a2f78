"""Rewarm's Python client. `rewarm.v1` has the messages, `rewarm.compat` the matching rules."""

from rewarm.client.channel import Tls
from rewarm.client.clients import AsyncClient, Client
from rewarm.client.registration import BackgroundRegistration, Registration
from rewarm.errors import RewarmError

__version__ = "0.1.0"
__all__ = ["AsyncClient", "BackgroundRegistration", "Client", "Registration", "RewarmError", "Tls"]

"""gcsfs's private names."""

from typing import Any

import aiohttp


async def open_session(fs: Any) -> aiohttp.ClientSession:
    """The HTTP session as gcsfs sets it up, with any client certificate; else a plain one."""
    if not hasattr(fs, "_set_session"):
        return aiohttp.ClientSession(**fs.session_kwargs)
    session: aiohttp.ClientSession = await fs._set_session()
    return session

"""Recognises the exceptions that say nothing about a sample, because a network or the host has failed.

The user's code may call any client library, so their exceptions are known by their names and their HTTP status.
"""

import errno
import http.client
import re
import socket
import ssl
import urllib.error
from collections.abc import Iterator, Mapping
from http import HTTPStatus

_NETWORK_TYPES = (
    ConnectionError,
    TimeoutError,
    socket.gaierror,
    socket.herror,
    ssl.SSLError,
    http.client.IncompleteRead,
    http.client.BadStatusLine,
)
_ERROR_NUMBERS = {
    *(errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.EAGAIN, errno.EBUSY, errno.EINTR),
    *(errno.EIO, errno.ESTALE, errno.ENOTCONN),
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.ENETRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH),
}
# These match the classes of requests, urllib3, httpx, aiohttp and botocore.
_NETWORK_CLASS = re.compile(
    r"Connect(ion)?(Closed)?Error|Timeout|NetworkError|ProtocolError|IncompleteRead|ChunkedEncoding|"
    r"Disconnected|ClientPayloadError|ResponseStreamingError"
)
# Arrow raises a plain OSError for every failure of S3.
_NETWORK_TEXT = re.compile(
    r"AWS Error (NETWORK_CONNECTION|SLOW_DOWN|THROTTLING|INTERNAL_FAILURE|SERVICE_UNAVAILABLE|REQUEST_TIMEOUT)|"
    r"curlCode|HTTP status (408|429|5\d\d)"
)
# torch and OpenCV raise their own errors when the host has no memory left.
_MEMORY_TEXT = re.compile(r"can't allocate memory|out of memory|std::bad_alloc|Insufficient memory", re.IGNORECASE)
_RETRIED_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


def is_transient(error: BaseException, outer: BaseException | None = None) -> bool:
    """Also looks at the exceptions that led to this one, up to `outer`, which the caller was already handling."""
    return any(_is_outage(each) or _is_out_of_memory(each) for each in _chain(error, outer))


def is_out_of_memory(error: BaseException, outer: BaseException | None = None) -> bool:
    return any(map(_is_out_of_memory, _chain(error, outer)))


def _chain(error: BaseException | None, outer: BaseException | None) -> Iterator[BaseException]:
    seen = {id(None), id(outer)}
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return True
    return bool(_MEMORY_TEXT.search(str(error)))


def _is_outage(error: BaseException) -> bool:
    status = _http_status(error)
    if status is not None and status >= HTTPStatus.BAD_REQUEST:
        return status in _RETRIED_STATUSES or status >= HTTPStatus.INTERNAL_SERVER_ERROR
    if isinstance(error, urllib.error.URLError) and isinstance(error.reason, OSError):
        return _is_outage(error.reason)
    if isinstance(error, OSError) and (error.errno in _ERROR_NUMBERS or _NETWORK_TEXT.search(str(error))):
        return True
    return isinstance(error, _NETWORK_TYPES) or any(
        _NETWORK_CLASS.search(kind.__name__) for kind in type(error).__mro__
    )


def _http_status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, Mapping):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        status = getattr(response, "status_code", None) or getattr(error, "status", None)
    return status if isinstance(status, int) else None

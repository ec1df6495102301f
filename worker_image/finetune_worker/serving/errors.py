"""Errors in the shape that OpenAI's clients read."""

import hmac
import logging
from http import HTTPStatus
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from finetune_worker.common.errors import first_line

log = logging.getLogger(__name__)


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def context_exceeded(context_length: int, problem: str, param: str) -> ApiError:
    # LangChain and LiteLLM recognise this error by its first words.
    message = f"This model's maximum context length is {context_length} tokens, {problem}."
    return ApiError(message, param, "context_length_exceeded")


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    log.error("A request has failed.", exc_info=error)
    return ApiError(f"The server has failed ({type(error).__name__}: {first_line(error)}).", status=500)


def require_key(request: web.Request, api_key: str) -> None:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    is_right = hmac.compare_digest(*(key.encode(errors="surrogateescape") for key in (given.strip(), api_key)))
    if not is_right or scheme.lower() != "bearer":
        message = "The API key is missing or wrong. Send it in the header `Authorization: Bearer KEY`."
        raise ApiError(message, code="invalid_api_key", status=401)


@web.middleware
async def openai_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    headers = {}
    try:
        return await handler(request)
    except web.HTTPException as error:
        if not isinstance(error, web.HTTPError) or error.content_type == "application/json":
            raise
        headers = {name: error.headers[name] for name in ("Allow", "Retry-After") if name in error.headers}
        problem = ApiError(_explained(error, request), status=error.status)
    except Exception as error:
        # A client that has left in mid-answer is no fault of the server's.
        if isinstance(error, ConnectionError) and (request.transport is None or request.transport.is_closing()):
            return web.Response(status=HTTPStatus.REQUEST_TIMEOUT)
        problem = as_api_error(error)
    return web.json_response(problem.body(), status=problem.status, headers=headers)


def _explained(error: web.HTTPError, request: web.Request) -> str:
    if isinstance(error, web.HTTPMethodNotAllowed):
        return f"{request.path} takes {' or '.join(sorted(error.allowed_methods))}, and not {request.method}."
    if isinstance(error, web.HTTPRequestEntityTooLarge):
        return f"The request is larger than the limit of {request.client_max_size // 2**20} MiB."
    if error is request.match_info.http_exception:
        advice = "" if "/v1/" in request.path else " A client's base URL has to end in /v1."
        return f"The server has no route {request.path}.{advice}"
    return error.text or error.reason

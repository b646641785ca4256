"""Makes SGLang's HTTP routes answer a malformed body with 400, and name the field at fault."""

from collections.abc import Callable
from typing import Any

from sglang_ddtree.compat import hooks

_Contract = Callable[[Any], str | None]


def install_hooks() -> None:
    hooks.wrap_front_end("sglang.srt.entrypoints.http_server.ORJSONRequest.json", _check_objects)
    hooks.wrap_front_end("sglang.srt.entrypoints.api_contract.generate_contract_error", _name_field)


async def _check_objects(original: Callable[..., Any], request: Any) -> Any:
    """SGLang's validators read these as objects before anything has checked that they are."""
    body = await original(request)
    _expect_object("The body", body)
    if body and request.url.path.endswith("/chat/completions"):
        path, part = [], body
        for key in ("response_format", "schema", "properties", "strict"):
            if not (part := part.get(key)):
                break
            path.append(key)
            _expect_object(".".join(path), part)
    return body


def _expect_object(name: str, value: object) -> None:
    from fastapi import HTTPException

    if not isinstance(value, dict | None):
        raise HTTPException(400, f"{name} must be a JSON object, not a {type(value).__name__}.")


def _name_field(contract: _Contract, body: Any) -> str | None:
    """The contract of /generate says which type it expected, but not where."""
    if (error := contract(body)) is None or not isinstance(body, dict):
        return error
    for field, value in body.items():
        parts = {field: value}
        if isinstance(value, dict):
            parts = {f"{field}.{key}": {key: value[key]} for key in value} | parts
        for name, part in parts.items():
            if contract({field: part}) == error:
                return f"{name}: {error}"
    return error

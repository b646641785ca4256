"""A server gives its keys to nobody."""

import json

from tests.support.servers import on
from tests.support.setup import ADMIN_KEY


@on("dflash")
def test_no_reply_or_log_line_has_the_admin_key(served):
    for route in ("/server_info", "/get_server_info", "/model_info", "/metrics"):
        assert ADMIN_KEY not in json.dumps(served.server.call(route)), route
    assert ADMIN_KEY not in served.server.log()
    info = served.server.call("/server_info")
    assert info["admin_api_key"] == info["internal_states"][0]["admin_api_key"] == "<redacted>"
    assert info["api_key"] is None and "--admin-api-key <redacted>" in info["launch_command"]

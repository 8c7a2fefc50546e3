"""Telling people: a Prefect event and, if one is set, a webhook.

The worker posts to the webhook itself. An automation would keep the URL, which is a secret, in the server's
database, and would not exist on a temporary server.
"""

import html
import http.client
import json
import time
import urllib.error
import urllib.request
from collections.abc import Mapping
from typing import Any
from uuid import NAMESPACE_URL, uuid5

from prefect import get_run_logger
from prefect.events import emit_event

from sluice.report.text import printable
from sluice.stages.run import Run

_PAUSES = (0, 1, 5)
_TIMEOUT_SECONDS = 10


def announce(
    run: Run, event: str, batch: str, message: str, facts: Mapping[str, Any], *, identity: str
) -> bool:
    """Return whether the webhook, if there is one, took it. The same `identity` gives the same event id."""
    dataset = run.settings.dataset
    event_id = uuid5(NAMESPACE_URL, f"{event}/{dataset}/{identity}")
    payload = {"dataset": dataset, "batch": batch, "message": message, **facts}
    resource = {"prefect.resource.id": f"sluice.dataset.{dataset}", "prefect.resource.name": dataset}
    emit_event(event, resource, payload=payload, id=event_id)
    if run.settings.webhook_url is None:
        return True
    # Chat services show `text`, and read <...> in it as a link or a mention.
    text = html.escape(printable(f"{event}: {dataset}/{batch}: {message}"), quote=False)
    body = json.dumps({"id": str(event_id), "event": event, "text": text, **payload}).encode()
    problem = post(run.settings.webhook_url.get_secret_value(), body)
    if problem:
        get_run_logger().warning("The webhook did not take %s: %s.", event, problem)
    return problem is None


def post(url: str, body: bytes) -> str | None:
    """Return None once the body is delivered, or else the cause, in words that never hold the URL."""
    for pause in _PAUSES:
        time.sleep(pause)
        try:
            request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
            urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS).close()
            return None
        except urllib.error.HTTPError as error:
            error.close()
            problem = f"it answered {error.code}"
        except (OSError, ValueError, http.client.HTTPException) as error:
            problem = f"it cannot be reached ({type(getattr(error, 'reason', error)).__name__})"
    return problem

"""The application of `serve`'s own server: Prefect, and the store's reports, which the UI links to."""

import base64
import hmac

from fastapi import FastAPI, Request, Response
from prefect.server.api.server import create_app as create_prefect_app
from prefect.settings import get_current_settings
from starlette.routing import Route

from sluice.errors import InputError
from sluice.report.summary import REPORT_NAME
from sluice.settings import load_settings
from sluice.store.dataset import Dataset
from sluice.store.errors import MissingObject

# A report shows text from a batch. In a sandbox it has no way to the Prefect API on the same address.
_SANDBOX = {"Content-Security-Policy": "sandbox allow-scripts allow-downloads"}


def create_app() -> FastAPI:
    store = load_settings().store
    secret = get_current_settings().server.api.auth_string
    expected = b"Basic " + base64.b64encode(secret.get_secret_value().encode()) if secret else None

    def report(request: Request) -> Response:
        if expected and not hmac.compare_digest(request.headers.get("Authorization", "").encode(), expected):
            return Response(status_code=401, headers={"WWW-Authenticate": 'Basic realm="Sluice"'})
        try:
            dataset = Dataset.open(store, request.path_params["dataset"])
            page = dataset.store.get(dataset.run_key(request.path_params["run"], REPORT_NAME))
        except (InputError, MissingObject):
            return Response("There is no such report.", status_code=404, media_type="text/plain")
        return Response(page, media_type="text/html", headers=_SANDBOX)

    app = create_prefect_app()
    app.router.routes.insert(0, Route(f"/reports/datasets/{{dataset}}/runs/{{run}}/{REPORT_NAME}", report))
    return app

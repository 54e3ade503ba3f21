"""A loopback stand-in for the service that MLflow's own Unity Catalog store talks to."""

import json
import re
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.loopback_server import LoopbackServer

TOKEN = "a-token-for-tests"


class Refused(Exception):
    """Holds an HTTP status, an error code and a message."""


class UnityCatalog(LoopbackServer):
    """Keeps models in memory. It wants three-level names, tag keys without dots, and searches by name."""

    def __init__(self):
        super().__init__(self._respond)
        self.models, self.files = {}, {}

    def _respond(self, request, body):
        address, status, answer = urlsplit(request.path), 200, {}
        try:
            if request.command == "PUT":
                self.files[unquote(address.path)] = body
            elif request.headers["Authorization"] != f"Bearer {TOKEN}":
                raise Refused(401, "UNAUTHENTICATED", "no token")
            else:
                fields = dict(parse_qsl(address.query)) | json.loads(body or "{}")
                answer = self.answer("/".join(address.path.split("/")[-2:]), fields)
        except Refused as refusal:
            status, code, message = refusal.args
            answer = {"error_code": code, "message": message}
        return status, json.dumps(answer).encode()

    def answer(self, action, request):
        if any("." in tag.get("key", "") for tag in [request, *request.get("tags", [])]):
            raise Refused(400, "INVALID_PARAMETER_VALUE", "a tag's key has a reserved character")
        if action == "fs/create-upload-url":
            return {"url": self.uri + request["path"]}
        if action == "registered-models/search":
            return {"registered_models": [{"name": name} for name in self.models]}
        if action == "model-versions/search":
            if not (named := re.fullmatch(r"name ?= ?'(.*)'", request.get("filter", ""))):
                raise Refused(400, "INVALID_PARAMETER_VALUE", "versions are searched by name only")
            versions = self._model(named[1])["versions"]
            return {"model_versions": [version | {"name": named[1]} for version in versions]}
        if action == "registered-models/create":
            self.models[request["name"].lower()] = {**request, "aliases": [], "versions": []}
        kind, _, verb = action.partition("/")
        if kind not in ("registered-models", "model-versions"):
            return {}
        model = self._model(request["name"])
        return (self._of_version if kind == "model-versions" else self._of_model)(model, verb, request)

    def _model(self, name):
        if name.count(".") != 2:
            raise Refused(400, "INVALID_PARAMETER_VALUE", "specify all three levels of the model")
        if name.lower() not in self.models:
            raise Refused(404, "RESOURCE_DOES_NOT_EXIST", "no such model")
        return self.models[name.lower()]

    def _of_model(self, model, verb, request):
        if verb == "alias":
            model["aliases"] = [{"alias": request["alias"], "version": request["version"]}]
        if verb == "update":
            model["description"] = request["description"]
        return {"registered_model": model | {"name": request["name"].lower()}}

    def _of_version(self, model, verb, request):
        if verb == "create":
            number = str(len(model["versions"]) + 1)
            model["versions"].append({**request, "version": number, "status": "PENDING_REGISTRATION"})
        version = model["versions"][int(request.get("version", 0)) - 1]
        if verb == "generate-temporary-credentials":
            return {"credentials": {"storage_mode": "DEFAULT_STORAGE"}}
        if verb == "finalize":
            version["status"] = "READY"
        if verb == "update":
            version["description"] = request["description"]
        if verb == "set-tag":
            version["tags"].append({"key": request["key"], "value": request["value"]})
        return {"model_version": version}

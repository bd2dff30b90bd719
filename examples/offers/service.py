"""A web service that chooses an offer for each customer, and is told of the sales.

RECORD=offers.db gunicorn --workers 2 --bind 127.0.0.1:8000 service:app
"""

import os

import flask
from rule import CUSTOM_OBJECTS

import safe_rl as srl

app = flask.Flask(__name__)
live = srl.SafeDeployment.load(os.environ["RECORD"], custom_objects=CUSTOM_OBJECTS)


@app.post("/offer")
def offer() -> dict:
    """Choose the offer for a visit. A request that is sent again gets the same one."""
    request = flask.request.get_json()
    step = live.act(request["customer"], episode=request["visit"], key="offer")
    return {"offer": step.action}


@app.post("/sale")
def sale() -> dict:
    """Note that a visit led to a sale. A visit that does not needs no call."""
    request = flask.request.get_json()
    return {"status": live.reward(request["visit"], 1, done=True, key="sale")}


@app.errorhandler(KeyError)
@app.errorhandler(ValueError)
def bad_request(error: Exception) -> tuple[dict, int]:
    """Refuse bad input, such as an unknown visit or a feature of the wrong kind."""
    return {"error": str(error)}, 400


@app.errorhandler(OSError)
def database_down(error: OSError) -> tuple[dict, int]:
    """Tell the client to try again."""
    return {"error": str(error)}, 503

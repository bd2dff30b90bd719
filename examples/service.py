"""A web service whose workers all serve from one record, live.db.

    gunicorn --workers 2 --bind 127.0.0.1:8000 service:app

Any worker can take any request: the client holds on to what /start gave it.
"""

import flask
import numpy as np

import safe_rl as srl

app = flask.Flask(__name__)
live = srl.SafeDeployment.load("live.db")


@app.post("/start")
def start() -> dict:
    """Choose the policy that this episode keeps to its end, and the tickets to report it by."""
    trial = live.trial
    watch = live.watching
    assignment = trial.assign() if trial else None
    policy = assignment.policy if assignment else live.policy
    is_watched = watch is not None and policy is live.policy  # a trial's candidate is not watched
    return {
        "policy": policy.fingerprint,
        "trial": assignment.id if assignment else None,
        "watch": watch.start() if is_watched else None,
    }


@app.post("/act")
def act() -> dict:
    """Return the action of the episode's own policy for one observation."""
    request = flask.request.get_json()
    policy = live.policy_with(request["episode"]["policy"])
    action, _ = policy.predict(np.array(request["observation"], dtype=np.float32))
    return {"action": action.tolist()}


@app.post("/finish")
def finish() -> dict:
    """Report the episode's return."""
    request = flask.request.get_json()
    episode = request["episode"]
    if episode["trial"]:
        live.record(episode["trial"], request["return"])
    if episode["watch"]:
        live.record(episode["watch"], request["return"])
    return {}


@app.errorhandler(ValueError)
def bad_request(error: ValueError) -> tuple[dict, int]:
    """Refuse bad input, such as a ticket that was used before or a return outside its range."""
    return {"error": str(error)}, 400

#!/usr/bin/env bash
# A CI job: fails unless the candidate is certified, and leaves a report either way.
# Usage: ship.sh INCUMBENT CANDIDATE
set -uo pipefail

safe-rl deploy --incumbent "$1" --candidate "$2" --deterministic --run-candidate \
    --env CartPole-v1 --env-kwargs max_episode_steps:50 --spec auto \
    --record simulator.db --report report.html -o certified.zip
code=$?
case $code in
    0) echo "Certified: stage certified.zip" ;;
    1) echo "Refused: see report.html" ;;
    *) echo "The test did not finish" ;;
esac
exit $code

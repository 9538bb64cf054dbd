import json
import os
import subprocess
import sys

import pytest

import hptune

PROGRAM = """
from huggingface_hub import constants
import hptune, json, os, subprocess
inherited = subprocess.check_output("echo $ORT_DISABLE_TELEMETRY $DISABLE_SAFETENSORS_CONVERSION", shell=True)
print(json.dumps([constants.HF_HUB_DISABLE_TELEMETRY, *inherited.decode().split()]))
"""


@pytest.mark.parametrize(("chosen", "expected"), [(None, [True, "1", "1"]), ("0", [False, "0", "0"])])
def test_libraries_report_nothing_unless_the_user_says_so(chosen, expected):
    switches = {*hptune._NO_REPORTING, "DO_NOT_TRACK", "DISABLE_TELEMETRY"}
    environment = {name: value for name, value in os.environ.items() if name not in switches}
    environment |= dict.fromkeys(hptune._NO_REPORTING, chosen) if chosen else {}
    assert json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment)) == expected

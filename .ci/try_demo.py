"""Runs a short `nanochat demo` from the installed package, and uses the page that it serves."""

import json
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

command = [Path(sys.executable).with_name("nanochat"), "demo", "--scale", "0.03", "--port", "0"]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as demo:
    try:
        for line in demo.stderr:
            print(line, end="", flush=True)
            if address := re.match(r"Chat at (\S+)", line):
                break
        else:
            sys.exit("The demo ended without serving its page.")
        fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
        for name, expected in {"": b"<title>", "page/api.js": b"fetch("}.items():
            assert expected in fetch(address[1] + name, timeout=60).read(), name
        body = json.dumps({"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 9})
        request = urllib.request.Request(
            address[1] + "v1/chat/completions", body.encode(), {"Content-Type": "application/json"}
        )
        assert json.load(fetch(request, timeout=60))["choices"][0]["finish_reason"]
    finally:
        demo.terminate()

"""Reading the manual's pages, and following one as a user would."""

import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

from tests.processes import closed_port

ROOT = Path(__file__).parents[1]
_FILE = r"# ([\w.]+\.(?:py|yaml))\n"  # a block that begins so is to be saved under that name


def blocks(page, language):
    """Its code in that language, less the files that it has the reader save."""
    pattern = rf"^```{language}\n(?!# \w+\.py\n)(.*?)^```"
    return re.findall(pattern, page.read_text(), re.MULTILINE | re.DOTALL)


def follow(page, folder, environment):
    """Save the page's files and run its commands, on free ports. Returns each one's output."""
    ports = {port: str(closed_port()) for port in ("8000", "8265")}
    text = re.sub("|".join(ports), lambda match: ports[match[0]], page.read_text())
    outputs = []
    with ExitStack() as stack:
        for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
            if name := re.match(_FILE, block):
                (folder / name[1]).write_text(block)
                continue
            assert language == "sh", block
            for line in block.replace("\\\n", "").splitlines():
                options = {"cwd": folder, "env": environment, "text": True}
                options |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
                if line.endswith("&"):
                    outputs.append(_start(line.removesuffix("&"), options, stack))
                elif name := re.match(r"export (\w+)=", line):
                    value = _run(f"{line}; printf %s ${name[1]}", options)
                    environment = environment | {name[1]: value}
                else:
                    outputs.append(_run(line, options))
    return outputs


def _run(line, options):
    done = subprocess.run(["bash", "-c", line], **options)
    assert done.returncode == 0, f"{line}\n{done.stdout}"
    return done.stdout


def _start(line, options, stack):
    process = stack.enter_context(subprocess.Popen(["bash", "-c", f"exec {line}"], **options))
    stack.callback(process.terminate)
    output = ""
    while not re.search("^(Ready|Serving)", output, re.MULTILINE):
        output += (more := process.stdout.readline())
        assert more, f"{line}\n{output}"
    return output

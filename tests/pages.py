"""Reading the manual's pages, and following one as a user would."""

import re
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.processes import closed_port

ROOT = Path(__file__).parents[1]
_FILE = r"# ([\w.]+\.(?:py|yaml))\n"  # a block that begins so is to be saved under that name


def saved_files(page):
    """The files that it has the reader save, by name."""
    found = re.findall(rf"^```\w+\n{_FILE}(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return dict(found)


def blocks(page, language):
    """Its code in that language, less the files that it has the reader save."""
    pattern = rf"^```{language}\n(?!# \w+\.py\n)(.*?)^```"
    return re.findall(pattern, page.read_text(), re.MULTILINE | re.DOTALL)


class Followed(NamedTuple):
    outputs: list  # of each command
    running: list  # the processes of those that end in `&`
    ports: dict  # that stand in for the page's


@contextmanager
def following(page, folder, environment):
    """Save the page's files and run its commands, on free ports."""
    done = Followed([], [], {port: str(closed_port()) for port in ("8000", "8265")})
    text = re.sub("|".join(done.ports), lambda match: done.ports[match[0]], page.read_text())
    options = {"cwd": folder, "env": dict(environment), "text": True}
    options |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with ExitStack() as stack:
        for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
            if name := re.match(_FILE, block):
                (folder / name[1]).write_text(block)
                continue
            assert language == "sh", block
            for line in block.replace("\\\n", "").splitlines():
                if line.endswith("&"):
                    process = subprocess.Popen(["bash", "-c", f"exec {line[:-1]}"], **options)
                    stack.callback(stack.enter_context(process).terminate)
                    done.running.append(process)
                    done.outputs.append(_until_ready(process))
                elif name := re.match(r"export (\w+)=", line):
                    options["env"][name[1]] = _run(f"{line}; printf %s ${name[1]}", options)
                else:
                    done.outputs.append(_run(line, options))
        yield done


def _run(line, options):
    done = subprocess.run(["bash", "-c", line], **options)
    assert done.returncode == 0, f"{line}\n{done.stdout}"
    return done.stdout


def _until_ready(process):
    output = ""
    while not re.search("^(Ready|Serving)", output, re.MULTILINE):
        output += (more := process.stdout.readline())
        assert more, output
    return output

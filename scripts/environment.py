"""Creates the virtual environment that the other scripts run in."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DEVELOPMENT_VERSION = (ROOT / ".python-version").read_text().strip()
# The extras that install only on DEVELOPMENT_VERSION, and the library that lacks a newer build.
BLOCKING_LIBRARIES = {"test": "Grain", "bench": "celer"}


def run_python(extra, *arguments):
    """Run Python with `arguments` in an environment that has `extra`; exit if it fails."""
    version = select_version(extra)
    directory = ROOT / f".venv-{version}"
    stamp = directory / f"installed-{extra}"
    expected_digest = hashlib.sha256(
        (ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)
    ).hexdigest()
    if not stamp.exists() or stamp.read_text() != expected_digest:
        python = create_environment(
            directory, find_python(version, BLOCKING_LIBRARIES.get(extra, "jaxreg"))
        )
        print(f"Installing the {extra} dependencies into {directory.name} ...", flush=True)
        # Compiling every module of every library would double the time of the installation.
        options = "--quiet", "--no-compile", "--editable"
        run_or_exit(python, "-m", "pip", "install", *options, f".[{extra}]")
        stamp.write_text(expected_digest)
    run_or_exit(_get_python_path(directory), *arguments)


def select_version(extra):
    """Return the running Python's version if `extra` supports it, else DEVELOPMENT_VERSION."""
    is_new_enough = sys.version_info[:2] >= tuple(map(int, DEVELOPMENT_VERSION.split(".")))
    if is_new_enough and extra not in BLOCKING_LIBRARIES:
        return "{}.{}".format(*sys.version_info)
    return DEVELOPMENT_VERSION


def find_python(version, needed_by):
    """Return the path of a Python `version` that has `venv`, or exit with instructions."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    directories = [*map(Path, os.get_exec_path()), *pyenv.glob(f"versions/{version}*/bin")]
    commands = [[sys.executable], *([x / f"python{version}"] for x in directories)]
    probe = "import ensurepip, sys; print('%d.%d' % sys.version_info[:2], sys.executable)"
    for command in [*commands, ["py", f"-{version}"]]:
        try:
            process = subprocess.run([*command, "-c", probe], capture_output=True, text=True)
        except OSError:
            continue
        actual_version, _, python = process.stdout.strip().partition(" ")
        if actual_version == version:
            return python
    sys.exit(
        f"This needs Python {version} with its venv module, for {needed_by}, and found none. "
        f"Install it, for example with 'uv python install {version}' or "
        f"'pyenv install {version}', so that python{version} is on the PATH."
    )


def create_environment(directory, python):
    """Create a virtual environment in `directory`, and return its interpreter's path."""
    run_or_exit(python, "-m", "venv", directory)
    return _get_python_path(directory)


def _get_python_path(directory):
    return directory / ("Scripts" if os.name == "nt" else "bin") / "python"


def run_or_exit(*command):
    if status := subprocess.call(command, cwd=ROOT):
        sys.exit(status)

"""Compiling LaTeX, where it is installed."""

import shutil
import subprocess

PDFLATEX = shutil.which("pdflatex")


def compiled(file, folder):
    """Compile a document in `folder`, and return the PDF's bytes."""
    command = [PDFLATEX, "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "-jobname=paper", file]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]
    return (folder / "paper.pdf").read_bytes()

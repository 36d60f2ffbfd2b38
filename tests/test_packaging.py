import shutil
import subprocess
import sys
import zipfile

from tests import processes
from tests.processes import ROOT


def test_the_wheel_has_every_file_and_runs_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for directory in "gpudbscan", "kernels":
        shutil.copytree(ROOT / directory, source / directory, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, source)
    files = [path.relative_to(source).as_posix() for path in source.glob("*/**/*.*")]
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name.replace("kernels/", "gpudbscan/kernels/") for name in files} <= set(wheel.namelist())
        wheel.extractall(site)
    script = """
        import gpudbscan
        print(gpudbscan.fit([[0], [1], [5]], 1, 2).labels, gpudbscan.kernels.rows.__file__)
    """
    assert processes.run_script(script, cwd=site) == f"[ 0  0 -1] {site / 'gpudbscan' / 'kernels' / 'rows.py'}"

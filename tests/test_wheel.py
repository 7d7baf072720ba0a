import os
import subprocess
import sys
import zipfile
from pathlib import Path


def test_the_wheel_holds_its_jobs_templates_and_tables(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=Path(__file__).parents[1], check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("hpcsim_cosmo-*.whl"))).extractall(tmp_path / "site")
    package = tmp_path / "site/hpcsim"
    command = [
        "submit",
        "bmode-quick",
        "--out",
        "run",
        "--site",
        package / "slurm/site-small.toml",
        "--dry-run",
    ]
    code = f"import hpcsim.cli.main as cli; assert cli.__file__.startswith({str(package)!r}); cli.main()"
    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    subprocess.run([sys.executable, "-c", code, *command], cwd=tmp_path, env=environment, check=True)
    assert "#SBATCH --ntasks=2" in (tmp_path / "run/slurm/train.sbatch").read_text()
    assert (package / "engine/report/page.html").exists()

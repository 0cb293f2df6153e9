"""Time every feature as whole processes, and print Markdown tables. Linux and macOS.

    python benchmarks/speed.py WORK_DIRECTORY [SUITE...] [--photos MANIFEST] [--peers PYTHON]

The datasets are generated in WORK_DIRECTORY once. `--peers` is a Python with imagededup and cleanvision.
"""

import argparse
import csv
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from timing import Job, compare_jobs, run_job

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
DATACOURT = Path(sys.executable).with_name("datacourt")
PYTEST = (sys.executable, "-m", "pytest", "-p", "no:cacheprovider")
PROFILES = ("manifest", "leakage", "fast", "deep")


def generate_dataset(kind: str, count: int) -> Path:
    """Return the manifest's path. Uses a subprocess, since a child inherits its parent's peak memory."""
    manifest = Path(f"{kind}-{count}", "manifest.csv").resolve()
    if not manifest.exists():
        subprocess.run(
            [sys.executable, BENCHMARK_DIRECTORY / "workloads.py", kind, str(count), manifest.parent],
            check=True,
        )
    return manifest


def make_cold_job(*command: object) -> Job:
    return Job(command, lambda: shutil.rmtree(".datacourt_cache", ignore_errors=True))


def build_audit_command(manifest: Path, *options: str) -> tuple[object, ...]:
    return DATACOURT, "audit", manifest, *options


def make_peer_job(name: str, manifest: Path, python: object = sys.executable) -> Job:
    return Job([python, BENCHMARK_DIRECTORY / "peers.py", name, manifest], expected_statuses=[0])


def write_earlier_manifest(manifest: Path) -> Path:
    """Write a manifest without every hundredth row, as an earlier version for the cache and the base."""
    with manifest.open(newline="", encoding="utf-8") as file:
        rows = [row for number, row in enumerate(csv.DictReader(file)) if number % 100]
    earlier = Path("earlier.csv").resolve()
    with earlier.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(row | {"path": manifest.parent / row["path"]} for row in rows)
    return earlier


def make_incremental_job(manifest: Path, profile: str) -> Job:
    """Simulate a pull request: a restored cache in which 1% of the images are missing."""
    saved_cache = f"cache-{profile}"
    shutil.rmtree(saved_cache, ignore_errors=True)
    run_job(
        Job(
            build_audit_command(
                write_earlier_manifest(manifest), f"--profile={profile}", f"--cache={saved_cache}"
            )
        )
    )

    def restore_cache() -> None:
        shutil.rmtree(".datacourt_cache", ignore_errors=True)
        shutil.copytree(saved_cache, ".datacourt_cache")

    return Job(build_audit_command(manifest, f"--profile={profile}"), restore_cache)


def measure_peers(options: argparse.Namespace) -> None:
    photos = options.photos or generate_dataset("500px", 3000)
    for name, profile in [("imagededup", "leakage"), ("cleanvision", "fast")]:
        jobs = {name: make_peer_job(name, photos, options.peers)} if options.peers else {}
        jobs[f"`{profile}`, cold"] = make_cold_job(*build_audit_command(photos, f"--profile={profile}"))
        jobs[f"`{profile}`, cold, through pytest"] = make_cold_job(
            *PYTEST, f"--datacourt-manifest={photos}", "--datacourt-only", f"--datacourt-profile={profile}"
        )
        jobs[f"`{profile}`, 1% new"] = make_incremental_job(photos, profile)
        run_job(next(iter(jobs.values())))  # warms the disk cache and the peer's bytecode
        compare_jobs(f"Against {name}", jobs, options.repeats)


def measure_features(options: argparse.Namespace) -> None:
    photos = options.photos or generate_dataset("500px", 3000)
    earlier, reference = write_earlier_manifest(photos), generate_dataset("500px", 100)
    script = f"import pytest_datacourt; pytest_datacourt.audit({str(photos)!r})"
    jobs = {"`fast`, through Python, cold": make_cold_job(sys.executable, "-c", script)}
    variants = [f"--profile={profile}" for profile in PROFILES] + ["--report=report"]
    if find_spec("onnxruntime"):
        variants += ["--embedder=mobilenet", "--embedder=dinov2"]
    for variant in variants:
        jobs |= {
            f"`{variant}`, cold": make_cold_job(*build_audit_command(photos, variant)),
            f"`{variant}`, warm": Job(build_audit_command(photos, variant)),
        }
    compare_jobs("Audits", jobs, 1)

    run_job(Job(build_audit_command(photos)))
    commands = {
        "audit": [],
        "diff": [f"--base={earlier}"],
        "contamination": [reference],
        "split": ["--repair", "--output=repaired.csv"],
        "review": ["--list"],
        "whatif": ["--drop-leaks", "--remove-duplicates", "--no-record"],
    }
    Path("repaired.csv").unlink(missing_ok=True)
    compare_jobs(
        "Commands, warm",
        {f"`{name}`": Job([DATACOURT, name, photos, *arguments]) for name, arguments in commands.items()},
        1,
    )


def measure_images(options: argparse.Namespace) -> None:
    for kind, count in [
        ("32px", 100),
        ("32px", 10_000),
        ("500px", 100),
        ("12mp-jpeg", 200),
        ("12mp-heic", 20),
    ]:
        manifest = generate_dataset(kind, count)
        jobs = {"Pillow, decoding alone": make_peer_job("pillow", manifest)} if kind == "12mp-jpeg" else {}
        jobs |= {
            f"`{profile}`, cold": make_cold_job(*build_audit_command(manifest, f"--profile={profile}"))
            for profile in ("leakage", "fast")
        }
        compare_jobs(
            f"{count:,} of {kind}",
            jobs | {"`fast`, warm": Job(build_audit_command(manifest))},
            options.repeats,
        )


def measure_scale(options: argparse.Namespace) -> None:
    for profile in ("leakage", "fast"):
        jobs = {
            f"{count:,} images": make_cold_job(
                *build_audit_command(generate_dataset("planted", count), f"--profile={profile}")
            )
            for count in (10_000, 100_000)
        }
        compare_jobs(f"`{profile}`, cold", jobs, 1)


def measure_rows(options: argparse.Namespace) -> None:
    manifest = generate_dataset("rows", 1_000_000)
    jobs = {
        "pandas": make_peer_job("pandas", manifest),
        "`manifest`": Job(build_audit_command(manifest, "--profile=manifest")),
    }
    compare_jobs("A million rows", jobs, options.repeats)


def measure_startup(options: argparse.Namespace) -> None:
    Path("test_nothing.py").write_text("def test_nothing():\n    pass\n")
    base_command = (*PYTEST, "--disable-plugin-autoload", "test_nothing.py")
    jobs = {
        "pytest without the plugin": Job(base_command),
        "pytest with it, unused": Job([*base_command, "-p", "datacourt"]),
        "`--collect-only`": Job(
            [*base_command, "-p", "datacourt", "--datacourt-manifest=any.csv", "--collect-only"]
        ),
        "`datacourt --help`": Job([DATACOURT, "--help"]),
    }
    compare_jobs("Startup", jobs, 10 * options.repeats)


SUITES: dict[str, Callable[[argparse.Namespace], None]] = {
    "peers": measure_peers,
    "features": measure_features,
    "images": measure_images,
    "rows": measure_rows,
    "startup": measure_startup,
    "scale": measure_scale,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all)")
    parser.add_argument(
        "--photos", type=lambda path: Path(path).resolve(), help="a CSV with path, label and split"
    )
    parser.add_argument("--peers", type=lambda path: Path(path).absolute())
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    options.work_directory.mkdir(parents=True, exist_ok=True)
    os.chdir(options.work_directory)
    Path("datacourt.yaml").touch()  # so that the settings of an enclosing project do not apply
    for name in options.suites or SUITES:
        SUITES[name](options)


if __name__ == "__main__":
    main()

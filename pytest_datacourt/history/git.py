"""Read the files of a git commit without changing the working tree or its index."""

import filecmp
import hashlib
import os
import posixpath
import re
import subprocess
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from msgspec import Struct

from pytest_datacourt.core.files import format_path
from pytest_datacourt.errors import DatacourtError
from pytest_datacourt.manifest.paths import is_url

_SYMLINK_MODE = "120000"
_SUBMODULE_MODE = "160000"

# git exports these to hooks. They describe the hook's repository as seen from the hook's working directory.
_REPOSITORY_VARIABLES = frozenset(
    {"GIT_DIR", "GIT_COMMON_DIR", "GIT_WORK_TREE", "GIT_IMPLICIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX"}
)
# With these options git treats an LFS pointer as ordinary content, so git-lfs need not be installed.
_DISABLE_LFS_OPTIONS = tuple(
    argument
    for setting in ("process=", "clean=", "smudge=", "required=false")
    for argument in ("-c", f"filter.lfs.{setting}")
)
# From the Git LFS specification: a pointer is smaller than 1024 bytes, and starts with its version.
_MAX_LFS_POINTER_BYTES = 1024
_LFS_POINTER = re.compile(
    rb"version https://git-lfs\S*\s.*?^oid sha256:([0-9a-f]{64})", re.DOTALL | re.MULTILINE
)
_MAX_LINK_DEPTH = 40  # the limit of Linux
_FULL_SHA = re.compile("[0-9a-f]{40}")


class UnavailableLfsError(DatacourtError):
    """The base has a file only as a Git LFS pointer."""


class TreeEntry(NamedTuple):
    mode: str
    object_id: str


class Commit(Struct, frozen=True):
    """A commit of the repository whose top-level directory is `work_tree`."""

    work_tree: Path
    sha: str

    def list_entries(self) -> dict[str, TreeEntry]:
        """Return every file, symbolic link and submodule, by its path relative to `work_tree`."""
        entries = {}
        for record in _split_records(_run_git(self.work_tree, "ls-tree", "-r", "-z", self.sha)):
            metadata, _, name = record.partition("\t")
            mode, _, object_id = metadata.split()
            entries[name] = TreeEntry(mode, object_id)
        return entries

    def list_possibly_changed_files(self) -> set[str]:
        """Return a superset of the commit's files that the working tree has overwritten or deleted.

        It includes LFS files whose index entry is stale, and files that git is told not to compare.
        """
        arguments = ("-z", "--name-only", "--no-renames", "--ignore-submodules", "--diff-filter=a")
        changed = _split_records(
            _run_git(self.work_tree, "diff", *arguments, self.sha, "--", options=_DISABLE_LFS_OPTIONS)
        )
        # Each record is "TAG name". The tag is "H" unless the entry is unmerged, or marked assume-unchanged
        # or skip-worktree.
        tagged = _split_records(_run_git(self.work_tree, "ls-files", "-z", "-v"))
        return changed | {record.partition(" ")[2] for record in tagged if not record.startswith("H")}

    def find_rename_source(self, name: str) -> str | None:
        """Return the name of the file `name` in this commit, if git detects a staged or committed rename."""
        # Without the pathspec, git would compare every added image with every deleted one.
        pathspec = f":(icase)*{posixpath.splitext(name)[1]}"
        arguments = ("-z", "--name-status", "--find-renames", "--ignore-submodules", "--diff-filter=R")
        output = _run_git(
            self.work_tree, "diff", *arguments, self.sha, "--", pathspec, options=_DISABLE_LFS_OPTIONS
        )
        fields = os.fsdecode(output).split("\0")  # the status, old name and new name of each rename
        return dict(zip(fields[2::3], fields[1::3], strict=True)).get(name)

    def read_link_targets(self, links: Mapping[str, TreeEntry]) -> dict[str, str]:
        """Return the target of each symbolic link in `links`."""
        object_ids = "".join(f"{entry.object_id}\n" for entry in links.values()).encode()
        output = BytesIO(_run_git(self.work_tree, "cat-file", "--batch=%(objectsize)", stdin=object_ids))
        targets = {}
        for name in links:  # git prints the size on one line, then the content and a newline
            size = int(output.readline())
            targets[name] = os.fsdecode(output.read(size))
            output.readline()
        return targets

    def find_submodule(self, name: str, entry: TreeEntry) -> "Commit | None":
        """Return the commit that `entry` pins, or None if the submodule's clone does not have it."""
        if not (self.work_tree / name / ".git").exists():
            return None
        try:
            return find_commit(entry.object_id, self.work_tree / name)
        except DatacourtError:
            return None

    def find_merge_base(self) -> "Commit | None":
        """Return the merge base of this commit and HEAD, or None if a shallow clone lacks it."""
        try:
            return Commit(
                self.work_tree, _run_git(self.work_tree, "merge-base", self.sha, "HEAD").decode().strip()
            )
        except DatacourtError:
            return None

    def export_files(self, files: Collection[str], directory: Path, *, use_lfs: bool = False) -> None:
        """Write `files` below `directory`. LFS files stay pointers unless `use_lfs` and git-lfs is set up."""
        with TemporaryDirectory(prefix="datacourt-") as index_directory:
            index = {"GIT_INDEX_FILE": str(Path(index_directory, "index"))}
            _run_git(self.work_tree, "read-tree", "--no-sparse-checkout", self.sha, env=index)
            _run_git(
                self.work_tree,
                *("checkout-index", "--force", "-z", "--stdin", f"--prefix={directory.as_posix()}/"),
                options=() if use_lfs else _DISABLE_LFS_OPTIONS,
                env=index,
                stdin=b"".join(os.fsencode(name) + b"\0" for name in files),
            )


def find_commit(ref: str, directory: Path) -> Commit:
    """Resolve `ref` in the repository that contains `directory`, or raise DatacourtError."""
    try:
        work_tree = Path(
            os.fsdecode(_run_git(directory, "rev-parse", "--show-toplevel").rstrip(b"\r\n"))
        ).resolve()
    except DatacourtError as error:
        raise DatacourtError(
            f"the base '{ref}' is not a file, and cannot be a git ref here: {error}"
        ) from error
    try:
        sha = _run_git(work_tree, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
    except DatacourtError as error:
        raise DatacourtError(
            f"the base '{ref}' is neither a file nor a commit of this clone. {_format_fetch_hint(ref)}"
        ) from error
    return Commit(work_tree, sha.decode().strip())


def get_user_name(directory: Path) -> str:
    """Return git's `user.name` in `directory`, or "" if git or the setting is missing."""
    try:
        return _run_git(directory, "config", "user.name").decode(errors="replace").strip()
    except DatacourtError:
        return ""


def get_default_branch(work_tree: Path) -> str | None:
    """Return the default branch of the remote `origin`, or None if the clone does not record it."""
    try:
        name = _run_git(work_tree, "symbolic-ref", "--short", "refs/remotes/origin/HEAD")
    except DatacourtError:
        return None
    return os.fsdecode(name).strip().removeprefix("origin/")


def is_any_ignored(work_tree: Path, paths: Collection[Path]) -> bool:
    try:
        return bool(_run_git(work_tree, "check-ignore", "--", *map(str, paths)))
    except DatacourtError:  # git also exits with status 1 if no path is ignored
        return False


def list_ignored(work_tree: Path, names: Collection[str]) -> set[str]:
    """Return those of `names` that git ignores, or all of them if git cannot tell."""
    stdin = b"".join(os.fsencode(f"./{name}") + b"\0" for name in names)
    try:
        output = _run_git(work_tree, "check-ignore", "-z", "--stdin", stdin=stdin, success_codes=(0, 1))
    except DatacourtError:  # a name is inside a submodule, or beyond a symbolic link
        return set(names)
    return {name.removeprefix("./") for name in _split_records(output)}


def _format_fetch_hint(ref: str) -> str:
    remote, _, branch = ref.partition("/")
    if "^" in ref or "~" in ref:
        command = "git fetch --deepen=50"
    elif branch and remote in ("origin", "upstream"):
        command = f"git fetch --depth=1 {remote} {branch}:refs/remotes/{ref}"
    else:
        refspec = ref if _FULL_SHA.fullmatch(ref) else f"{ref}:{ref}"
        command = f"git fetch --depth=1 origin {refspec}"
    return f"Fetch it with `{command}`, or give actions/checkout `fetch-depth: 0`."


def _build_environment(directory: Path) -> dict[str, str]:
    """Return an environment in which git finds the repository that contains `directory`."""
    environment = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    if "GIT_DIR" in os.environ and "GIT_WORK_TREE" in os.environ:
        # Such a working tree need not contain `.git`, and git could then not discover its repository.
        paths = {name: Path(os.environ[name]).resolve() for name in ("GIT_DIR", "GIT_WORK_TREE")}
        if directory.resolve().is_relative_to(paths["GIT_WORK_TREE"]) and not (directory / ".git").exists():
            environment |= {name: str(path) for name, path in paths.items()}
    return environment


def _run_git(
    directory: Path,
    *arguments: str,
    options: Sequence[str] = (),
    env: dict[str, str] | None = None,
    stdin: bytes = b"",
    success_codes: Collection[int] = (0,),
) -> bytes:
    command = ["git", "--no-optional-locks", *options, "-C", str(directory), *arguments]
    environment = _build_environment(directory) | (env or {})
    try:
        process = subprocess.run(command, input=stdin, capture_output=True, env=environment, check=False)
    except OSError as error:
        raise DatacourtError(f"git cannot be run: {error.strerror}") from error
    if process.returncode not in success_codes:
        raise DatacourtError(f"git {arguments[0]} failed: {process.stderr.decode(errors='replace').strip()}")
    return process.stdout


def _split_records(output: bytes) -> set[str]:
    """Split the NUL-separated output of a git command that was run with `-z`."""
    return set(os.fsdecode(output).split("\0")) - {""}


class Mirror:
    """A temporary `directory` into which the files of `commit` are exported on demand.

    It includes the submodules that are available. A *name* is a POSIX path relative to `commit.work_tree`.
    """

    def __init__(self, commit: Commit, directory: Path) -> None:
        self.commit, self.work_tree, self.directory = commit, commit.work_tree, directory
        self.commit_by_name: dict[str, Commit] = {}  # `commit`, or that of the file's submodule
        self.link_targets: dict[str, str] = {}
        self._add_entries(commit, "")
        directory.mkdir(parents=True, exist_ok=True)

    def _add_entries(self, commit: Commit, prefix: str) -> None:
        entries = commit.list_entries()
        for name, entry in entries.items():
            if entry.mode != _SUBMODULE_MODE:
                self.commit_by_name[prefix + name] = commit
            elif submodule := commit.find_submodule(name, entry):
                self._add_entries(submodule, f"{prefix}{name}/")
        links = {name: entry for name, entry in entries.items() if entry.mode == _SYMLINK_MODE}
        if links:
            self.link_targets |= {
                prefix + name: target for name, target in commit.read_link_targets(links).items()
            }

    def get_name(self, path: str | Path) -> str | None:
        """Return the name of a working tree path, or None if it is outside the repository.

        Symbolic links inside the repository are not followed: the base may have had other targets.
        """
        absolute = Path(os.path.normpath(Path(path).absolute()))
        for ancestor in (*reversed(absolute.parents), absolute):
            if (resolved := ancestor.resolve()).is_relative_to(self.work_tree):
                return (resolved / absolute.relative_to(ancestor)).relative_to(self.work_tree).as_posix()
        return None

    def get_names(self, root: str, locations: Sequence[str]) -> list[str | None]:
        """Return the name of each manifest location, or None for a URL or a path outside the repository."""
        if is_url(root):
            return [None] * len(locations)
        directory_names: dict[str, str | None] = {}
        names: list[str | None] = []
        for location in locations:
            directory, file_name = posixpath.split(location)
            if directory not in directory_names:
                directory_names[directory] = (
                    None if is_url(location) else self.get_name(Path(root, directory))
                )
            parent = directory_names[directory]
            if parent is None:
                names.append(None)
            else:
                names.append(file_name if parent == "." else f"{parent}/{file_name}")
        return names

    def follow_links(self, name: str) -> str:
        """Resolve `name` through the base's symbolic links. The result may be outside the repository."""
        if not self.link_targets:
            return name
        for _ in range(_MAX_LINK_DEPTH):
            parts = name.split("/")
            prefixes = ("/".join(parts[:length]) for length in range(1, len(parts) + 1))
            link = next((prefix for prefix in prefixes if prefix in self.link_targets), None)
            if link is None:
                break
            target = posixpath.join(posixpath.dirname(link), self.link_targets[link]) + name[len(link) :]
            name = posixpath.normpath(target).removeprefix(f"{self.work_tree.as_posix()}/")
        return name

    def list_files(self, directory: str) -> list[str]:
        """Return the names at or below `directory`, where "." is the whole repository."""
        prefix = "" if directory == "." else f"{directory}/"
        return [name for name in self.commit_by_name if name.startswith(prefix) or name == directory]

    def to_working_tree(self, text: str) -> str:
        """Rewrite the mirror's paths in `text` as paths of the working tree."""
        return text.replace(str(self.directory), str(self.work_tree)).replace(
            self.directory.as_posix(), self.work_tree.as_posix()
        )

    def export_files(self, names: Iterable[str], *, use_lfs: bool = False) -> None:
        """Write `names` below `directory`. LFS files stay pointers unless `use_lfs`."""
        names_by_commit = defaultdict(list)
        for name in names:
            names_by_commit[self.commit_by_name[name]].append(name)
        for commit, commit_names in names_by_commit.items():
            prefix = self._get_prefix(commit)
            files = [name.removeprefix(prefix) for name in commit_names]
            commit.export_files(files, self.directory / prefix, use_lfs=use_lfs)

    def export_changed(self, names: Collection[str]) -> list[str]:
        """Export and return those of `names` whose content differs in the working tree."""
        candidates = {
            self._get_prefix(commit) + name
            for commit in {self.commit_by_name[name] for name in names}
            for name in commit.list_possibly_changed_files()
        }.intersection(names)
        self.export_files(candidates)
        return sorted(name for name in candidates if not self._is_unchanged(name))

    def fetch_lfs_files(self, names: Iterable[str], working_copies: Iterable[str] = ()) -> None:
        """Replace the exported LFS pointers among `names` with their content, or raise.

        A file of the working tree supplies the content if it has the pointer's hash, and either has the
        same name or is among `working_copies`. Only the rest needs git-lfs.
        """
        digest_by_name = {name: read_lfs_digest(self.directory / name) for name in names}
        digests = {name: digest for name, digest in digest_by_name.items() if digest}
        if not digests:
            return
        paths = [*(self.work_tree / name for name in digests), *map(Path, working_copies)]
        path_by_digest = {_hash_file(path): path for path in paths}
        for name, digest in digests.items():
            if digest in path_by_digest:
                (self.directory / name).write_bytes(path_by_digest[digest].read_bytes())
        missing = sorted(name for name, digest in digests.items() if digest not in path_by_digest)
        cause = "git-lfs is not installed, not enabled in this repository, or set to skip downloads"
        try:
            self.export_files(missing, use_lfs=True)
            missing = [name for name in missing if read_lfs_digest(self.directory / name)]
        except DatacourtError as error:
            cause = str(error).splitlines()[-1]
        if missing:
            example = format_path(self.work_tree / missing[0])
            raise UnavailableLfsError(
                f"the content of {len(missing):,} changed file(s), such as {example}, "
                f"is available only as a Git LFS pointer ({cause}). Install git-lfs, then run "
                f"`git lfs install --local` and `git lfs fetch origin {self.commit_by_name[missing[0]].sha}`."
            )

    def _get_prefix(self, commit: Commit) -> str:
        """Return the directory of a submodule's `commit` with a trailing slash, or "" for the main commit."""
        return (
            ""
            if commit.work_tree == self.work_tree
            else f"{commit.work_tree.relative_to(self.work_tree).as_posix()}/"
        )

    def _is_unchanged(self, name: str) -> bool:
        exported_path, working_path = self.directory / name, self.work_tree / name
        if not working_path.is_file():
            return False
        if filecmp.cmp(exported_path, working_path, shallow=False):
            return True
        digest = read_lfs_digest(exported_path)
        return digest is not None and digest == _hash_file(working_path)


def read_lfs_digest(path: Path) -> str | None:
    """Return the SHA-256 that `path` points to, or None if it is not a Git LFS pointer."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        pointer = _LFS_POINTER.match(file.read(_MAX_LFS_POINTER_BYTES))
    return pointer[1].decode() if pointer else None


def _hash_file(path: Path) -> str | None:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None

"""Uploads an export to the hub. The token is the hub client's own: from `HF_TOKEN`, or from `hf auth login`."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, get_token, is_offline_mode
from huggingface_hub.errors import RepositoryNotFoundError

from lit_llm import terminal
from lit_llm.errors import UserError, require
from lit_llm.export.model_card import METRICS, PLOT
from lit_llm.export.options import ExportOptions

# Files of an earlier upload that loaders would read in place of the new files, or beside them.
_SUPERSEDED = [
    "model*.safetensors*",
    "adapter_config.json",
    "adapter_model.safetensors",
    "config.json",
    "generation_config.json",
    "chat_template.jinja",
    "model-*.gguf",
    "Modelfile",
    "earlier/*",
    "earlier_adapters.json",
    METRICS,
    PLOT,
]


def is_export(folder: Path) -> bool:
    has_config = (folder / "config.json").is_file() or (folder / "adapter_config.json").is_file()
    return has_config and any(folder.glob("*.safetensors"))


def check_access(options: ExportOptions) -> None:
    """Check that the hub accepts the token, and that nothing would be public by accident. Creates nothing."""
    if not options.hub_repo:
        return
    require(not is_offline_mode(), f"HF_HUB_OFFLINE is set, so nothing can be uploaded to {options.hub_repo}")
    require(get_token(), f"uploading to {options.hub_repo} needs a token: set HF_TOKEN, or run `hf auth login`")
    with _as_user_error("the hub cannot be reached, or refuses the token"):
        api = HfApi()
        account = api.whoami()
        for repo, kind in ((options.hub_repo, "model"), (options.metrics_repo, "dataset")):
            if repo:
                _require_write_access(account, repo)
            if repo and not options.public:
                require(
                    _is_private(api, repo, kind) is not False,
                    f"{repo} exists and is public. Set `public` to upload to it, or name another repository.",
                )


def _require_write_access(account: dict[str, Any], repo: str) -> None:
    """`account` is the hub's answer to `whoami`. Names on the hub ignore case."""
    token = account.get("auth", {}).get("accessToken", {})
    require(token.get("role") != "read", "the hub token can only read; uploading needs one that can write")
    owner = repo.partition("/")[0].lower()
    if token.get("role") == "fineGrained":
        scopes = token.get("fineGrained", {}).get("scoped", [])
        writable = {one["entity"].get("name", "").lower() for one in scopes if "repo.write" in one["permissions"]}
        require(writable & {owner, repo.lower()}, f"the fine-grained hub token has no permission to write to {repo}")
        return
    organisations = [one["name"] for one in account.get("orgs", []) if one.get("roleInOrg") != "read"]
    owners = [account["name"], *organisations]
    problem = f"the hub token is {account['name']}'s, who cannot write to {repo}"
    require(owner in map(str.lower, owners), f"{problem}; name a repository of {' or '.join(owners)}")


def publish(folder: str | Path, options: ExportOptions) -> str | None:
    """Upload the export in `folder` if `options` name a repository, and return its URL. `folder` never changes."""
    repo = options.hub_repo
    if not repo:
        return None
    folder = Path(folder).expanduser()
    require(is_export(folder), f"{folder} holds no exported model or adapter")
    has_metrics = (folder / METRICS).is_file()
    try:
        check_access(options)
        with _as_user_error(f"the upload to {repo} failed"):
            api = HfApi()
            url = _create(api, repo, "model", options.public)
            api.upload_folder(
                repo_id=repo,
                folder_path=folder,
                ignore_patterns=[".*"],
                delete_patterns=_SUPERSEDED,
                commit_message="Upload a model trained with lit-llm",
            )
        terminal.out.print(f"Uploaded to {url}")
        if options.metrics_repo and has_metrics:
            _publish_metrics(api, folder / METRICS, model=repo, repo=options.metrics_repo, public=options.public)
    except UserError as error:
        retry = _retry_command(folder, options)
        raise UserError(f"{error}\nThe export is safe in {folder}. To try again:\n  {retry}") from None
    if options.metrics_repo and not has_metrics:
        terminal.warn(f"{folder} has no {METRICS}, so nothing went to {options.metrics_repo}")
    return url


def _publish_metrics(api: HfApi, file: Path, *, model: str, repo: str, public: bool) -> None:
    """Each model has one file, with its name in a column, so that many runs can share a data set."""
    header, *rows = file.read_text(encoding="utf-8").splitlines()
    lines = [f"model,{header}", *(f"{model},{row}" for row in rows)]
    with _as_user_error(f"the upload to {repo} failed"):
        url = _create(api, repo, "dataset", public)
        api.upload_file(
            path_or_fileobj="".join(f"{line}\n" for line in lines).encode(),
            path_in_repo=f"data/{model.replace('/', '--')}.csv",
            repo_id=repo,
            repo_type="dataset",
            commit_message=f"Upload the metrics of {model}",
        )
    terminal.out.print(f"Uploaded the metrics to {url}")


def _create(api: HfApi, repo: str, kind: str, public: bool) -> str:
    url = api.create_repo(repo, repo_type=kind, private=not public, exist_ok=True)
    if public and _is_private(api, repo, kind):
        terminal.warn(f"{repo} exists and stays private, as its earlier files would be public too; see its settings")
    return str(url)


def _is_private(api: HfApi, repo: str, kind: str) -> bool | None:
    """None if there is no such repository."""
    try:
        return bool(api.repo_info(repo, repo_type=kind).private)
    except RepositoryNotFoundError:
        return None


def _retry_command(folder: Path, options: ExportOptions) -> str:
    words = ["lit-llm", "push", str(folder), str(options.hub_repo)]
    words += ["--metrics_repo", options.metrics_repo] if options.metrics_repo else []
    return shlex.join([*words, "--public"] if options.public else words)


@contextmanager
def _as_user_error(what: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the hub client, HTTP and its storage backend share no narrower base
        cause = " ".join(str(getattr(error, "server_message", None) or error).split()) or type(error).__name__
        token = get_token()
        # The original is dropped, because its text and traceback may show the token.
        raise UserError(f"{what}: {cause.replace(token, '***') if token else cause}") from None

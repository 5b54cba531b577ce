"""Routes for branches, tags and pull requests."""

from __future__ import annotations

from tests.loopback.protocol import (
    API,
    DATE,
    HubError,
    Json,
    Reply,
    Request,
    route,
)


@route("GET", API + "/refs")
def list_refs(hub, request, repo_id):
    refs = hub.repo(request, repo_id).refs
    groups = {"branches": "refs/heads/", "tags": "refs/tags/", "pullRequests": "refs/pr/"}
    listing = {
        group: [
            {"name": ref.removeprefix(prefix), "ref": ref, "targetCommit": sha}
            for ref, sha in refs.items()
            if ref.startswith(prefix)
        ]
        for group, prefix in groups.items()
    }
    return Reply({**listing, "converts": []})


@route("POST", API + "/branch/(?P<branch>[^/]+)")
def create_branch(hub, request, repo_id, branch):
    start = request.json().get("startingPoint", "main")
    return create_ref(hub, request, repo_id, f"refs/heads/{branch}", start)


@route("POST", API + "/tag/(?P<revision>[^/]+)")
def create_tag(hub, request, repo_id, revision):
    return create_ref(hub, request, repo_id, f"refs/tags/{request.json()['tag']}", revision)


def create_ref(hub, request: Request, repo_id: str, ref: str, revision: str) -> Reply:
    repo = hub.repo(request, repo_id, write=True)
    if ref in repo.refs:
        raise HubError(409, f"Reference already exists: {ref}")
    repo.refs[ref] = repo.sha(revision)
    return Reply({})


@route("DELETE", API + "/branch/(?P<branch>[^/]+)")
def delete_branch(hub, request, repo_id, branch):
    repo = hub.repo(request, repo_id, write=True)
    if branch == "main":
        raise HubError(403, "Cannot delete the main branch")
    if repo.refs.pop(f"refs/heads/{branch}", None) is None:
        raise HubError(404, f"Invalid rev id: {branch}", "RevisionNotFound")
    return Reply({})


@route("POST", API + "/discussions")
def create_pull(hub, request, repo_id):
    repo = hub.repo(request, repo_id, write=True)
    return Reply({"num": repo.open_pull(request.json()["title"], "refs/heads/main", "draft")})


@route("GET", API + "/discussions")
def list_pulls(hub, request, repo_id):
    wanted = request.query.get("status", ["all"])[0]
    statuses = {"open": ("open", "draft"), "closed": ("closed", "merged")}.get(wanted)
    pulls = hub.repo(request, repo_id).pulls
    found = [describe_pull(repo_id, p) for p in pulls if not statuses or p["status"] in statuses]
    return Reply({"discussions": found, "count": len(found), "start": 0})


@route("GET", API + r"/discussions/(?P<num>\d+)")
def get_pull(hub, request, repo_id, num):
    return Reply(describe_pull(repo_id, hub.repo(request, repo_id).pull(num)))


@route("POST", API + r"/discussions/(?P<num>\d+)/status")
def set_pull_status(hub, request, repo_id, num):
    pull = hub.repo(request, repo_id, write=True).pull(num)
    pull["status"] = status = request.json()["status"]
    event = {"id": "0", "type": "status-change", "createdAt": DATE, "data": {"status": status}}
    return Reply({"newStatus": event})


@route("POST", API + r"/discussions/(?P<num>\d+)/merge")
def merge_pull(hub, request, repo_id, num):
    repo = hub.repo(request, repo_id, write=True)
    pull = repo.pull(num)
    if pull["status"] != "open":
        raise HubError(400, f"A {pull['status']} pull request cannot be merged")
    fork, theirs = repo.files(pull["fork"]), repo.files(f"refs/pr/{num}")
    files = dict(repo.files(pull["base"]))
    for path in fork.keys() | theirs.keys():
        if theirs.get(path) == fork.get(path):
            continue
        if files.get(path) not in (fork.get(path), theirs.get(path)):
            raise HubError(409, f"Merge conflict in {path}")
        files[path] = theirs.get(path)
    files = {path: entry for path, entry in files.items() if entry}
    pull.update(
        status="merged", merge=repo.commit(pull["base"], files, f"{pull['title']} (#{num})")
    )
    return Reply({})


@route("POST", API + r"/discussions/(?P<num>\d+)/title")
def rename_pull(hub, request, repo_id, num):
    pull, title = hub.repo(request, repo_id, write=True).pull(num), request.json()["title"]
    data = {"from": pull["title"], "to": title}
    pull["title"] = title
    return Reply({"newTitle": {"id": "0", "type": "title-change", "createdAt": DATE, "data": data}})


@route("POST", API + r"/discussions/(?P<num>\d+)/comment")
def comment_on_pull(hub, request, repo_id, num):
    pull, text = hub.repo(request, repo_id, write=True).pull(num), request.json()["comment"]
    pull.setdefault("comments", []).append(text)
    return Reply({"newMessage": describe_comment(text)})


def describe_comment(text: str) -> Json:
    data = {"edited": False, "hidden": False, "latest": {"raw": text}}
    author = {"name": "tester"}
    return {"id": "0", "type": "comment", "createdAt": DATE, "author": author, "data": data}


def describe_pull(repo_id: str, pull: Json) -> Json:
    return {
        "num": pull["num"],
        "title": pull["title"],
        "status": pull["status"],
        "author": {"name": "tester"},
        "createdAt": DATE,
        "repo": {"name": repo_id, "type": "model"},
        "isPullRequest": True,
        "events": [describe_comment(text) for text in pull.get("comments", [])],
        "filesWithConflicts": [],
        "changes": {"base": pull["base"], "mergeCommitId": pull.get("merge")},
    }

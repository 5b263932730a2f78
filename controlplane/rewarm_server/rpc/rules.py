"""The roles that may call each RPC. An RPC that is not listed is refused, even to an admin."""

from typing import NamedTuple

from rewarm import v1 as pb

_VIEWER, _SCHEDULER = pb.ROLE_VIEWER, pb.ROLE_SCHEDULER
_WORKER, _AGENT = pb.ROLE_WORKER, pb.ROLE_AGENT


class Rule(NamedTuple):
    roles: frozenset[int]
    """The roles that may call the RPC, besides admin."""
    writes: bool = False
    enters_sandbox: bool = False
    """The call lasts as long as the sandbox chooses, so it counts as a stream and not as load."""


def _read(*roles: int) -> Rule:
    return Rule(frozenset(roles))


def _write(*roles: int) -> Rule:
    return Rule(frozenset(roles), writes=True)


def _in_sandbox(*, writes: bool) -> Rule:
    """Return the rule for a sandbox's content, which can hold secrets and so excludes viewers."""
    return Rule(frozenset({_SCHEDULER}), writes, enters_sandbox=True)


# The handlers confine a worker's or an agent's token to its own pool and id, with Caller.check_*.
RULES = {
    "RegisterWorker": _write(_WORKER),
    "Heartbeat": _write(_WORKER),
    "StreamHeartbeats": _write(_WORKER),
    "DeleteWorker": _write(_WORKER),
    "GetWorker": _read(_VIEWER, _SCHEDULER, _WORKER),
    "ListWorkers": _read(_VIEWER, _SCHEDULER),
    "WatchWorkers": _read(_VIEWER, _SCHEDULER),
    "DrainWorker": _write(),
    "ResumeWorker": _write(),
    "ListDrains": _read(_VIEWER, _SCHEDULER),
    "FindRestoreCandidates": _read(_VIEWER, _SCHEDULER),
    "BatchFindRestoreCandidates": _read(_VIEWER, _SCHEDULER),
    "Reserve": _write(_SCHEDULER),
    "BatchReserve": _write(_SCHEDULER),
    "Release": _write(_SCHEDULER),
    "ReportRestore": _write(_SCHEDULER, _WORKER),
    "CreateSnapshot": _write(_SCHEDULER, _WORKER),
    "GetSnapshot": _read(_VIEWER, _SCHEDULER),
    "ListSnapshots": _read(_VIEWER, _SCHEDULER),
    "DeleteSnapshot": _write(_SCHEDULER),
    "UpdateSnapshotHolders": _write(_SCHEDULER, _WORKER),
    "SettleUpload": _write(_WORKER),
    "ReindexSnapshots": _write(),
    "CreateSandbox": _write(_SCHEDULER),
    "GetSandbox": _read(_VIEWER, _SCHEDULER),
    "ListSandboxes": _read(_VIEWER, _SCHEDULER),
    "WatchSandboxes": _read(_VIEWER, _SCHEDULER),
    "CheckpointSandbox": _write(_SCHEDULER),
    "StopSandbox": _write(_SCHEDULER),
    "SuspendSandbox": _in_sandbox(writes=True),
    "ResumeSandbox": _in_sandbox(writes=True),
    "MoveSandbox": _in_sandbox(writes=True),
    "UpdateSandbox": _in_sandbox(writes=True),
    # A URL changes nothing, but counts as a write so that giving out its token is audited.
    "GetSandboxUrl": _write(_SCHEDULER),
    "ExecSandbox": _in_sandbox(writes=True),
    "StreamLogs": _in_sandbox(writes=False),
    "StartProcess": _in_sandbox(writes=True),
    "AttachProcess": _in_sandbox(writes=False),
    "WriteProcess": _in_sandbox(writes=True),
    "ResizeProcess": _in_sandbox(writes=True),
    "SignalProcess": _in_sandbox(writes=True),
    "ListProcesses": _in_sandbox(writes=False),
    "WriteFile": _in_sandbox(writes=True),
    "ReadFile": _in_sandbox(writes=False),
    "ListFiles": _in_sandbox(writes=False),
    "StatFile": _in_sandbox(writes=False),
    "MakeDirectory": _in_sandbox(writes=True),
    "MoveFile": _in_sandbox(writes=True),
    "RemoveFile": _in_sandbox(writes=True),
    "ApplyTemplate": _write(_SCHEDULER),
    "GetTemplate": _read(_VIEWER, _SCHEDULER),
    "ListTemplates": _read(_VIEWER, _SCHEDULER),
    "DeleteTemplate": _write(_SCHEDULER),
    "GetFleetSummary": _read(_VIEWER, _SCHEDULER),
    "GetCoverage": _read(_VIEWER, _SCHEDULER),
    "PlanChange": _read(_VIEWER, _SCHEDULER),
    "GetCpuBaseline": _read(_VIEWER, _SCHEDULER),
    "GetRuntime": _read(_VIEWER, _SCHEDULER),
    "ListRuntimes": _read(_VIEWER, _SCHEDULER),
    "FindNeededRuntimes": _read(_VIEWER, _SCHEDULER, _WORKER),
    "BlockRuntime": _write(),
    "UnblockRuntime": _write(),
    "ListRuntimeBlocks": _read(_VIEWER, _SCHEDULER),
    "RetireRuntime": _write(),
    "ReinstateRuntime": _write(),
    "ListRetirements": _read(_VIEWER, _SCHEDULER),
    "ListEvents": _read(_VIEWER, _SCHEDULER),
    "ApplyPool": _write(),
    "GetPool": _read(_VIEWER, _SCHEDULER),
    "ListPools": _read(_VIEWER, _SCHEDULER),
    "DeletePool": _write(),
    "ReconcilePool": _write(),
    "CreateClientEnrollment": _write(_WORKER),
    "DeleteClientEnrollment": _write(_WORKER),
    "CreateNodeEnrollment": _write(_AGENT),
    "DeleteNodeEnrollment": _write(_AGENT),
    "ConfirmEnrollment": _write(_WORKER, _AGENT),
    "PollClientEnrollments": _read(_WORKER),
    "ListEnrollments": _read(_VIEWER, _SCHEDULER),
    "ListZones": _read(_VIEWER, _SCHEDULER),
    "RevokeMember": _write(),
    "CheckThunder": _read(),
    "GetGpuUsage": _read(_VIEWER, _SCHEDULER),
    "ReportMachine": _write(_AGENT),
    "GetMachine": _read(_VIEWER, _SCHEDULER),
    "ListMachines": _read(_VIEWER, _SCHEDULER),
    "DeleteMachine": _write(_AGENT),
    "DrainMachine": _write(),
    "ResumeMachine": _write(),
    # An export changes nothing, but counts as a write so that it is audited.
    "ExportStore": _write(),
    "ImportStore": _write(),
    "IssueToken": _write(),
    "ListTokens": _read(),
    "RevokeToken": _write(),
    "GetCaller": _read(_VIEWER, _SCHEDULER, _WORKER, _AGENT),
}

"""One method for each RPC. The protos document the RPCs and their fields."""

from rewarm import v1 as pb
from rewarm.client.methods import BidiStream, ClientStream, Paginated, Stream, Unary


class Api:
    """The methods that `Client` and `AsyncClient` share."""

    register_worker = Unary(pb.RegisterWorkerRequest, pb.RegisterWorkerResponse)
    heartbeat = Unary(pb.HeartbeatRequest, pb.HeartbeatResponse)
    stream_heartbeats = BidiStream(pb.StreamHeartbeatsRequest, pb.StreamHeartbeatsResponse)
    get_worker = Unary(pb.GetWorkerRequest, pb.GetWorkerResponse)
    list_workers = Unary(pb.ListWorkersRequest, pb.ListWorkersResponse)
    iter_workers = Paginated(list_workers, pb.Worker)
    delete_worker = Unary(pb.DeleteWorkerRequest, pb.DeleteWorkerResponse)
    watch_workers = Stream(pb.WatchWorkersRequest, pb.WatchWorkersResponse)
    drain_worker = Unary(pb.DrainWorkerRequest, pb.DrainWorkerResponse)
    resume_worker = Unary(pb.ResumeWorkerRequest, pb.ResumeWorkerResponse)
    list_drains = Unary(pb.ListDrainsRequest, pb.ListDrainsResponse)
    iter_drains = Paginated(list_drains, pb.Drain)

    find_restore_candidates = Unary(
        pb.FindRestoreCandidatesRequest, pb.FindRestoreCandidatesResponse
    )
    batch_find_restore_candidates = Unary(
        pb.BatchFindRestoreCandidatesRequest, pb.BatchFindRestoreCandidatesResponse
    )
    reserve = Unary(pb.ReserveRequest, pb.ReserveResponse)
    batch_reserve = Unary(pb.BatchReserveRequest, pb.BatchReserveResponse)
    release = Unary(pb.ReleaseRequest, pb.ReleaseResponse)
    report_restore = Unary(pb.ReportRestoreRequest, pb.ReportRestoreResponse)

    create_snapshot = Unary(pb.CreateSnapshotRequest, pb.CreateSnapshotResponse)
    get_snapshot = Unary(pb.GetSnapshotRequest, pb.GetSnapshotResponse)
    list_snapshots = Unary(pb.ListSnapshotsRequest, pb.ListSnapshotsResponse)
    iter_snapshots = Paginated(list_snapshots, pb.Snapshot)
    delete_snapshot = Unary(pb.DeleteSnapshotRequest, pb.DeleteSnapshotResponse)
    update_snapshot_holders = Unary(
        pb.UpdateSnapshotHoldersRequest, pb.UpdateSnapshotHoldersResponse
    )
    settle_upload = Unary(pb.SettleUploadRequest, pb.SettleUploadResponse)
    reindex_snapshots = Unary(pb.ReindexSnapshotsRequest, pb.ReindexSnapshotsResponse)

    create_sandbox = Unary(pb.CreateSandboxRequest, pb.CreateSandboxResponse)
    get_sandbox = Unary(pb.GetSandboxRequest, pb.GetSandboxResponse)
    list_sandboxes = Unary(pb.ListSandboxesRequest, pb.ListSandboxesResponse)
    iter_sandboxes = Paginated(list_sandboxes, pb.Sandbox)
    watch_sandboxes = Stream(pb.WatchSandboxesRequest, pb.WatchSandboxesResponse)
    exec_sandbox = Stream(pb.ExecSandboxRequest, pb.ExecSandboxResponse)
    stream_logs = Stream(pb.StreamLogsRequest, pb.StreamLogsResponse)
    checkpoint_sandbox = Unary(pb.CheckpointSandboxRequest, pb.CheckpointSandboxResponse)
    stop_sandbox = Unary(pb.StopSandboxRequest, pb.StopSandboxResponse)
    suspend_sandbox = Unary(pb.SuspendSandboxRequest, pb.SuspendSandboxResponse)
    resume_sandbox = Unary(pb.ResumeSandboxRequest, pb.ResumeSandboxResponse)
    get_sandbox_url = Unary(pb.GetSandboxUrlRequest, pb.GetSandboxUrlResponse)
    move_sandbox = Unary(pb.MoveSandboxRequest, pb.MoveSandboxResponse)
    update_sandbox = Unary(pb.UpdateSandboxRequest, pb.UpdateSandboxResponse)

    start_process = Unary(pb.StartProcessRequest, pb.StartProcessResponse)
    attach_process = Stream(pb.AttachProcessRequest, pb.AttachProcessResponse)
    write_process = Unary(pb.WriteProcessRequest, pb.WriteProcessResponse)
    resize_process = Unary(pb.ResizeProcessRequest, pb.ResizeProcessResponse)
    signal_process = Unary(pb.SignalProcessRequest, pb.SignalProcessResponse)
    list_processes = Unary(pb.ListProcessesRequest, pb.ListProcessesResponse)

    write_file = ClientStream(pb.WriteFileRequest, pb.WriteFileResponse)
    read_file = Stream(pb.ReadFileRequest, pb.ReadFileResponse)
    list_files = Unary(pb.ListFilesRequest, pb.ListFilesResponse)
    iter_files = Paginated(list_files, pb.FileInfo)
    stat_file = Unary(pb.StatFileRequest, pb.StatFileResponse)
    make_directory = Unary(pb.MakeDirectoryRequest, pb.MakeDirectoryResponse)
    move_file = Unary(pb.MoveFileRequest, pb.MoveFileResponse)
    remove_file = Unary(pb.RemoveFileRequest, pb.RemoveFileResponse)

    apply_template = Unary(pb.ApplyTemplateRequest, pb.ApplyTemplateResponse)
    get_template = Unary(pb.GetTemplateRequest, pb.GetTemplateResponse)
    list_templates = Unary(pb.ListTemplatesRequest, pb.ListTemplatesResponse)
    iter_templates = Paginated(list_templates, pb.Template)
    delete_template = Unary(pb.DeleteTemplateRequest, pb.DeleteTemplateResponse)

    get_fleet_summary = Unary(pb.GetFleetSummaryRequest, pb.GetFleetSummaryResponse)
    get_coverage = Unary(pb.GetCoverageRequest, pb.GetCoverageResponse)
    plan_change = Unary(pb.PlanChangeRequest, pb.PlanChangeResponse)
    get_cpu_baseline = Unary(pb.GetCpuBaselineRequest, pb.GetCpuBaselineResponse)
    get_runtime = Unary(pb.GetRuntimeRequest, pb.GetRuntimeResponse)
    list_runtimes = Unary(pb.ListRuntimesRequest, pb.ListRuntimesResponse)
    iter_runtimes = Paginated(list_runtimes, pb.OfferedRuntime)
    find_needed_runtimes = Unary(pb.FindNeededRuntimesRequest, pb.FindNeededRuntimesResponse)
    block_runtime = Unary(pb.BlockRuntimeRequest, pb.BlockRuntimeResponse)
    unblock_runtime = Unary(pb.UnblockRuntimeRequest, pb.UnblockRuntimeResponse)
    list_runtime_blocks = Unary(pb.ListRuntimeBlocksRequest, pb.ListRuntimeBlocksResponse)
    retire_runtime = Unary(pb.RetireRuntimeRequest, pb.RetireRuntimeResponse)
    reinstate_runtime = Unary(pb.ReinstateRuntimeRequest, pb.ReinstateRuntimeResponse)
    list_retirements = Unary(pb.ListRetirementsRequest, pb.ListRetirementsResponse)
    list_events = Unary(pb.ListEventsRequest, pb.ListEventsResponse)
    iter_events = Paginated(list_events, pb.Event)

    apply_pool = Unary(pb.ApplyPoolRequest, pb.ApplyPoolResponse)
    get_pool = Unary(pb.GetPoolRequest, pb.GetPoolResponse)
    list_pools = Unary(pb.ListPoolsRequest, pb.ListPoolsResponse)
    iter_pools = Paginated(list_pools, pb.Pool)
    delete_pool = Unary(pb.DeletePoolRequest, pb.DeletePoolResponse)
    reconcile_pool = Unary(pb.ReconcilePoolRequest, pb.ReconcilePoolResponse)

    create_client_enrollment = Unary(
        pb.CreateClientEnrollmentRequest, pb.CreateClientEnrollmentResponse
    )
    create_node_enrollment = Unary(pb.CreateNodeEnrollmentRequest, pb.CreateNodeEnrollmentResponse)
    delete_client_enrollment = Unary(
        pb.DeleteClientEnrollmentRequest, pb.DeleteClientEnrollmentResponse
    )
    delete_node_enrollment = Unary(pb.DeleteNodeEnrollmentRequest, pb.DeleteNodeEnrollmentResponse)
    confirm_enrollment = Unary(pb.ConfirmEnrollmentRequest, pb.ConfirmEnrollmentResponse)
    poll_client_enrollments = Unary(
        pb.PollClientEnrollmentsRequest, pb.PollClientEnrollmentsResponse
    )
    list_enrollments = Unary(pb.ListEnrollmentsRequest, pb.ListEnrollmentsResponse)
    iter_enrollments = Paginated(list_enrollments, pb.Enrollment)
    list_zones = Unary(pb.ListZonesRequest, pb.ListZonesResponse)
    revoke_member = Unary(pb.RevokeMemberRequest, pb.RevokeMemberResponse)
    check_thunder = Unary(pb.CheckThunderRequest, pb.CheckThunderResponse)
    get_gpu_usage = Unary(pb.GetGpuUsageRequest, pb.GetGpuUsageResponse)

    report_machine = Unary(pb.ReportMachineRequest, pb.ReportMachineResponse)
    get_machine = Unary(pb.GetMachineRequest, pb.GetMachineResponse)
    list_machines = Unary(pb.ListMachinesRequest, pb.ListMachinesResponse)
    iter_machines = Paginated(list_machines, pb.Machine)
    delete_machine = Unary(pb.DeleteMachineRequest, pb.DeleteMachineResponse)
    drain_machine = Unary(pb.DrainMachineRequest, pb.DrainMachineResponse)
    resume_machine = Unary(pb.ResumeMachineRequest, pb.ResumeMachineResponse)

    issue_token = Unary(pb.IssueTokenRequest, pb.IssueTokenResponse)
    list_tokens = Unary(pb.ListTokensRequest, pb.ListTokensResponse)
    iter_tokens = Paginated(list_tokens, pb.Token)
    revoke_token = Unary(pb.RevokeTokenRequest, pb.RevokeTokenResponse)
    get_caller = Unary(pb.GetCallerRequest, pb.GetCallerResponse)

    export_store = Stream(pb.ExportStoreRequest, pb.ExportStoreResponse)
    import_store = Unary(pb.ImportStoreRequest, pb.ImportStoreResponse)

# Prometheus rules for one cluster. Every router reports the whole cluster, hence `max`.
# docs/monitoring.md says what to do about each.
groups:
  - name: baton
    rules:
      - alert: BatonSilent
        expr: absent(baton_streams)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: No router answers.}
      - alert: BatonPoolDown
        expr: max(baton_streams) unless on () count(max by (role) (baton_worker_up) == 1) == 2
        for: 1m
        labels: {severity: critical}
        annotations: {summary: A pool has no worker that serves.}
      - alert: BatonRequestsFailing
        expr: max(increase(baton_requests_total{outcome="failed"}[5m])) > 0
        labels: {severity: critical}
        annotations: {summary: Requests have failed.}
      - alert: BatonDamagedMoves
        expr: max(increase(baton_damaged_moves_total[15m])) > 0
        labels: {severity: critical}
        annotations: {summary: Cache bytes have failed their checksums.}
      - alert: BatonWorkerDown
        expr: max by (worker) (baton_worker_up) == 0
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.worker }} makes no progress, or is out of reach."}
      - alert: BatonStreamsStalled
        expr: max(baton_longest_stall_seconds) > 5
        for: 1m
        labels: {severity: warning}
        annotations: {summary: Answers pause for over 5 s.}
      - alert: BatonSlowFirstToken
        expr: histogram_quantile(0.9, max by (le) (rate(baton_queue_seconds_bucket[5m]))) > 8
        for: 10m
        labels: {severity: warning}
        annotations: {summary: A tenth of the requests wait over 8 s in the queue.}
      - alert: BatonRefusing
        expr: max(rate(baton_refusals_total[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: The queue is full.}
      - alert: BatonStoreFull
        expr: max(increase(baton_evictions_total[10m])) > 0 or max(rate(baton_skipped_checkpoints_total[10m])) > 0.1 * max(rate(baton_checkpoints_total[10m]))
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Streams lose their cache or their checkpoints for lack of room.}
      - alert: BatonSlowCopies
        expr: max(rate(baton_copied_bytes_total{direction="in"}[10m])) / max(rate(baton_copy_seconds_total{direction="in"}[10m])) < 1e9
        for: 15m
        labels: {severity: warning}
        annotations: {summary: Caches move at under 1 GB/s.}
      - alert: BatonBadFile
        expr: max by (file) (baton_bad_file) == 1
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "A router cannot read its new {{ $labels.file }}."}

version: v2
lint:
  use: [STANDARD, COMMENTS]
  ignore: [baton/v1/transfer.proto, baton/v1/worker.proto]  # internal
  ignore_only:
    COMMENTS: [baton/v1/admin.proto]
